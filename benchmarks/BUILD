load("//tools:defs.bzl", "scripts")

scripts(
    name = "benchmarks",
    deps = [
        "//:smalti",
        "//tests:harness",
    ],
)
