load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "rules",
    test_deps = [
        "//:smalti",
        "//mosaic:test_util",
    ],
    visibility = ["//pallas/frontend:__subpackages__"],
    deps = [
        "//jaxlib_ext/jaxprs",
        "//mosaic/analysis",
        "//mosaic/ir",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend",
        "//pallas/frontend:base",
        "//pallas/frontend/refs",
    ],
)
