load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "ir",
    test_deps = ["//mosaic:test_util"],
    visibility = [
        "//mosaic:__subpackages__",
        "//pallas:__subpackages__",
    ],
)
