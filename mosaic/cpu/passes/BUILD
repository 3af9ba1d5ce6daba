load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "passes",
    test_deps = ["//mosaic:test_util"],
    visibility = [
        "//mosaic/cpu:__pkg__",
        "//mosaic/sanitize:__pkg__",
        "//pallas/check:__pkg__",
        "//pallas/integration:__pkg__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/cpu",
        "//mosaic/cpu/llvm",
        "//mosaic/ir",
        "//mosaic/layout",
        "//mosaic/passes",
    ],
)
