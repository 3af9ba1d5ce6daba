load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "mosaic",
    test_deps = ["//mosaic/cpu:pipeline"],
    visibility = [
        "//:__pkg__",
        "//pallas/integration:__pkg__",
    ],
)
