load("//tools:defs.bzl", "smalti_library", "smalti_package")

# What refs are made of. The driver of the rules, `lowering.py`, lies above refs.
_BASE = [
    "arguments.py",
    "avals.py",
    "bit_fields.py",
    "locations.py",
    "names.py",
    "nesting.py",
    "parameters.py",
    "semantics.py",
]

# Whole calls, which need every backend.
_CALLS = [
    "all_rules.py",
    "call_parameters.py",
    "grid_call.py",
    "mesh_call.py",
]

smalti_library(
    name = "base",
    srcs = _BASE,
    visibility = [
        "//pallas/check:__pkg__",
        "//pallas/frontend:__subpackages__",
        "//pallas/integration:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
        "//pallas",
        "//pallas/compat",
    ],
)

smalti_library(
    name = "calls",
    srcs = _CALLS,
    visibility = ["//pallas/integration:__pkg__"],
    deps = [
        ":base",
        ":frontend",
        "//mosaic/analysis",
        "//mosaic/ir",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend/gpu",
        "//pallas/frontend/refs",
        "//pallas/frontend/rules",
        "//pallas/frontend/sparsecore",
        "//pallas/frontend/tpu",
        "//pallas/frontend/triton",
    ],
)

smalti_package(
    name = "frontend",
    exclude = _BASE + _CALLS,
    test_deps = [
        "//:smalti",
        "//mosaic:test_util",
    ],
    visibility = [
        "//pallas/check:__pkg__",
        "//pallas/frontend:__subpackages__",
        "//pallas/integration:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        ":base",
        "//mosaic/analysis",
        "//mosaic/ir",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend/refs",
    ],
)
