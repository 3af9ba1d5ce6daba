load("//tools:defs.bzl", "smalti_library", "smalti_package")

# The ways to switch Smalti on. They lie above the checks that `strict` runs, and the hook below.
_SWITCHES = [
    "activation.py",
    "plugin.py",
    "pytest_plugin.py",
    "pytest_summary.py",
    "recording.py",
    "strict.py",
]

smalti_library(
    name = "switches",
    srcs = _SWITCHES,
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//pallas/check:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        ":integration",
        "//pallas",
        "//pallas/check",
        "//pallas/compat",
        "//pallas/report",
    ],
)

smalti_package(
    name = "integration",
    exclude = _SWITCHES,
    test_deps = [
        "//:smalti",
        "//jaxlib_ext:test_util",
        "//mosaic:test_util",
        "//pallas/compat:test_util",
    ],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//pallas/check:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        "//jaxlib_ext",
        "//jaxlib_ext/jaxprs",
        "//mosaic",
        "//mosaic/analysis",
        "//mosaic/cpu:pipeline",
        "//mosaic/cpu/llvm",
        "//mosaic/ir",
        "//mosaic/passes",
        "//mosaic/sanitize",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend",
        "//pallas/frontend:base",
        "//pallas/frontend:calls",
    ],
)
