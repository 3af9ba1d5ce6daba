load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "lowering",
    test_deps = ["//xla_spmd:test_util"],
    visibility = ["//xla_spmd:__pkg__"],
    deps = [
        "//jaxlib_ext",
        "//xla_spmd/device",
        "//xla_spmd/importer",
        "//xla_spmd/jaxprs",
        "//xla_spmd/planner",
        "//xla_spmd/rules",
    ],
)
