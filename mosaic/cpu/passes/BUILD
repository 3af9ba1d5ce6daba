load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "passes",
    test_deps = ["//mosaic:test_util"],
    visibility = [
        "//mosaic/cpu:__pkg__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/cpu",
        "//mosaic/cpu:ops",
        "//mosaic/cpu/llvm",
        "//mosaic/ir",
        "//mosaic/layout",
        "//mosaic/passes",
    ],
)
