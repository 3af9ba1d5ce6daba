load("//tools:defs.bzl", "component")

component(
    name = "cli",
    test_deps = ["//:smalti"],
    visibility = ["//:__pkg__"],
    deps = [
        "//pallas",
        "//xla_spmd",
    ],
)

[
    py_binary(
        name = "smalti",
        srcs = [main],
        main = main,
        deps = ["//:smalti"],
    )
    for main in glob(["main.py"])
]
