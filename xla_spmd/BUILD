load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "xla_spmd",
    visibility = ["//:__pkg__"],
    deps = [
        "//jaxlib_ext",
        "//xla_spmd/importer",
        "//xla_spmd/jaxprs",
        "//xla_spmd/lowering",
    ],
)
