load("//tools:defs.bzl", "smalti_library", "smalti_package")

# `smalti.check` switches its chip on, and the checks themselves serve `strict` too.
_API = ["api.py"]

smalti_library(
    name = "api",
    srcs = _API,
    visibility = [
        "//:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        ":check",
        "//pallas",
        "//pallas/integration:switches",
        "//pallas/report",
    ],
)

smalti_package(
    name = "check",
    exclude = _API,
    test_deps = [
        "//:smalti",
        "//pallas/compat:test_util",
    ],
    visibility = [
        "//:__pkg__",
        "//pallas/integration:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        "//jaxlib_ext",
        "//jaxlib_ext/jaxprs",
        "//mosaic/analysis",
        "//mosaic/cpu:pipeline",
        "//mosaic/ir",
        "//mosaic/layout",
        "//mosaic/passes",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend:base",
        "//pallas/frontend/gpu",
        "//pallas/integration",
        "//pallas/report",
    ],
)
