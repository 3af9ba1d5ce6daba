load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "gpu",
    test_deps = [
        "//:smalti",
        "//mosaic:test_util",
        "//pallas/compat:test_util",
    ],
    visibility = [
        "//pallas/check:__pkg__",
        "//pallas/frontend:__pkg__",
        "//pallas/frontend/triton:__pkg__",
    ],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
        "//mosaic/layout",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend",
        "//pallas/frontend:base",
        "//pallas/frontend/refs",
        "//pallas/frontend/rules",
    ],
)
