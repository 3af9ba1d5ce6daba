load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "passes",
    test_deps = ["//mosaic:test_util"],
    visibility = [
        "//mosaic/cpu:__subpackages__",
        "//mosaic/sanitize:__pkg__",
        "//pallas/check:__pkg__",
        "//pallas/integration:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
    ],
)
