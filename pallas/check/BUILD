load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "check",
    test_deps = [
        "//:smalti",
        "//pallas/compat:test_util",
    ],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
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
