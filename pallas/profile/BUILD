load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "profile",
    test_deps = [
        "//:smalti",
        "//pallas/compat:test_util",
    ],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
    ],
    deps = [
        "//jaxlib_ext/jaxprs",
        "//mosaic/analysis",
        "//mosaic/ir",
        "//mosaic/passes",
        "//pallas",
        "//pallas/check",
        "//pallas/check:api",
        "//pallas/compat",
        "//pallas/frontend:base",
        "//pallas/integration",
        "//pallas/report",
    ],
)
