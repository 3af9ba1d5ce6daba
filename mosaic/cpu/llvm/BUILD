load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "llvm",
    test_deps = ["//mosaic:test_util"],
    visibility = [
        "//cli:__pkg__",
        "//mosaic/cpu:__subpackages__",
        "//pallas/integration:__pkg__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/cpu:ops",
        "//mosaic/ir",
        "//mosaic/layout",
    ],
)
