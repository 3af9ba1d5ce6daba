load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "jaxlib_ext",
    cc_deps = ["//tools:xla_ffi"],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//pallas:__subpackages__",
        "//xla_spmd:__subpackages__",
    ],
)
