load("//tools:defs.bzl", "scripts")

scripts(
    name = "examples",
    large_deps = {"gpt2.py": ["@gpt2//:packages"]},
    deps = ["//:smalti"],
)
