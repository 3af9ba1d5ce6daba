load("//tools:defs.bzl", "scripts")

scripts(
    name = "examples",
    deps = ["//:smalti"],
)
