load("//tools:defs.bzl", "scripts")

scripts(
    name = "benchmarks",
    large_deps = {
        script: ["@tokamax//:packages"]
        for script in [
            "chip_times/accuracy.py",
            "chip_times/fit.py",
            "chip_times/ranking.py",
            "cross_entropy.py",
            "ragged_gather.py",
        ]
    },
    deps = [
        "//:smalti",
        "//tests:harness",
    ],
)
