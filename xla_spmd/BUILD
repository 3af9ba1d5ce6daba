load("//tools:defs.bzl", "component")

component(
    name = "xla_spmd",
    test_deps = ["//jaxlib_ext:test_util"],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//tests:__pkg__",
    ],
    deps = [
        "//jaxlib_ext",
        "//pallas",
    ],
)
