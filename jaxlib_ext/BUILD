load("//tools:defs.bzl", "component")

component(
    name = "jaxlib_ext",
    cc_deps = ["@python//:xla_ffi"],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//pallas:__pkg__",
        "//tests:__pkg__",
        "//xla_spmd:__pkg__",
    ],
)
