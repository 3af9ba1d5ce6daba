load("//tools:defs.bzl", "smalti_library", "smalti_package")

# The list of passes lies above them, and the cost models that they share lie below.
_PIPELINE = ["pipeline.py"]

smalti_library(
    name = "pipeline",
    srcs = _PIPELINE,
    visibility = [
        "//mosaic:__pkg__",
        "//pallas/integration:__pkg__",
    ],
    deps = [
        ":cpu",
        "//mosaic/analysis",
        "//mosaic/cpu/llvm",
        "//mosaic/cpu/passes",
        "//mosaic/ir",
        "//mosaic/passes",
        "//mosaic/sanitize",
    ],
)

smalti_package(
    name = "cpu",
    exclude = _PIPELINE,
    test_deps = ["//mosaic:test_util"],
    visibility = ["//mosaic/cpu:__subpackages__"],
    deps = [
        "//mosaic/analysis",
        "//mosaic/cpu/llvm",
        "//mosaic/ir",
        "//mosaic/layout",
    ],
)
