load("//tools:defs.bzl", "smalti_library", "smalti_package")

# The list of passes lies above them, and the cost models that they share lie below.
_PIPELINE = ["pipeline.py"]

_OPS = [
    "cost.py",
    "ops.py",
]

smalti_library(
    name = "pipeline",
    srcs = _PIPELINE,
    visibility = [
        "//mosaic:__pkg__",
        "//pallas/check:__pkg__",
        "//pallas/frontend/tpu:__pkg__",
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

smalti_library(
    name = "ops",
    srcs = _OPS,
    visibility = ["//mosaic:__subpackages__"],
    deps = ["//mosaic/ir"],
)

smalti_package(
    name = "cpu",
    exclude = _PIPELINE + _OPS,
    test_deps = ["//mosaic:test_util"],
    visibility = ["//mosaic/cpu:__subpackages__"],
    deps = [
        ":ops",
        "//mosaic/analysis",
        "//mosaic/cpu/llvm",
        "//mosaic/ir",
        "//mosaic/layout",
    ],
)
