load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "planner",
    visibility = [
        "//xla_spmd/device:__pkg__",
        "//xla_spmd/importer:__pkg__",
        "//xla_spmd/kernels:__pkg__",
        "//xla_spmd/lowering:__pkg__",
        "//xla_spmd/rules:__pkg__",
    ],
)
