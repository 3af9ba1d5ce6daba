load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "xla_spmd",
    test_deps = ["//:smalti"],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
    ],
    deps = [
        "//jaxlib_ext",
        "//pallas/compat",
    ],
)
