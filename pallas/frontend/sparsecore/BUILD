load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "sparsecore",
    test_deps = [
        "//:smalti",
        "//mosaic:test_util",
    ],
    visibility = ["//pallas/frontend:__subpackages__"],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
        "//pallas/compat",
        "//pallas/frontend",
        "//pallas/frontend:base",
        "//pallas/frontend/refs",
        "//pallas/frontend/rules",
        "//pallas/frontend/tpu",
    ],
)
