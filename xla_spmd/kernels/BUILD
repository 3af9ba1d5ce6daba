load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "kernels",
    test_deps = ["//xla_spmd:test_util"],
    visibility = [
        "//xla_spmd/importer:__pkg__",
        "//xla_spmd:__pkg__",
    ],
    deps = [
        "//jaxlib_ext",
        "//jaxlib_ext/jaxprs",
        "//xla_spmd/device",
        "//xla_spmd/jaxprs",
        "//xla_spmd/planner",
        "//xla_spmd/rules",
    ],
)
