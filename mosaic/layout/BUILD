load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "layout",
    test_deps = ["//mosaic:test_util"],
    visibility = [
        "//mosaic/cpu:__subpackages__",
        "//pallas:__subpackages__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
    ],
)
