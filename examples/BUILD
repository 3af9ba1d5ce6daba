load("//tools:defs.bzl", "scripts", "sources")

sources()

scripts(
    name = "examples",
    large_deps = {
        "gpt2.py": ["@gpt2//:packages"],
        "train_transformer.py": ["@flax//:packages"],
    },
    deps = ["//:smalti"],
)
