load("//tools:defs.bzl", "component")

component(
    name = "mosaic",
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//pallas:__pkg__",
        "//tests:__pkg__",
    ],
)
