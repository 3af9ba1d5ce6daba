load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "refs",
    test_deps = [
        "//:smalti",
        "//mosaic:test_util",
    ],
    visibility = ["//pallas/frontend:__subpackages__"],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend:base",
    ],
)
