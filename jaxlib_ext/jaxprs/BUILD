load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "jaxprs",
    visibility = [
        "//:__pkg__",
        "//pallas:__subpackages__",
        "//xla_spmd:__subpackages__",
    ],
)
