load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "xla_spmd",
    test_deps = ["//:smalti"],  # A pickle names `smalti.UnevenArray`.
    visibility = ["//:__pkg__"],
    deps = [
        "//jaxlib_ext",
        "//jaxlib_ext/jaxprs",
        "//xla_spmd/importer",
        "//xla_spmd/jaxprs",
        "//xla_spmd/kernels",
        "//xla_spmd/lowering",
        "//xla_spmd/rules",
    ],
)
