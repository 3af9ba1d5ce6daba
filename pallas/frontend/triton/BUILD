load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "triton",
    test_deps = [
        "//:smalti",
        "//mosaic:test_util",
    ],
    visibility = ["//pallas/frontend:__pkg__"],
    deps = [
        "//mosaic/analysis",
        "//mosaic/ir",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend",
        "//pallas/frontend:base",
        "//pallas/frontend/gpu",
        "//pallas/frontend/refs",
        "//pallas/frontend/rules",
    ],
)
