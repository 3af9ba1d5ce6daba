load("//tools:defs.bzl", "component")

component(
    name = "pallas",
    test_deps = [
        "//jaxlib_ext:test_util",
        "//mosaic:test_util",
    ],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//tests:__pkg__",
        "//xla_spmd:__pkg__",
    ],
    deps = [
        "//jaxlib_ext",
        "//mosaic",
    ],
)
