load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "compat",
    test_deps = ["//:smalti"],
    visibility = [
        "//cli:__pkg__",
        "//pallas:__subpackages__",
    ],
)
