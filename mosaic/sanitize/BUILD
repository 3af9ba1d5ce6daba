load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "sanitize",
    test_deps = ["//mosaic:test_util"],
    visibility = [
        "//mosaic/cpu:__pkg__",
        "//pallas/integration:__pkg__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
        "//mosaic/passes",
    ],
)
