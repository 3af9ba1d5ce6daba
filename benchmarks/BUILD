load("//tools:defs.bzl", "scripts")

scripts(
    name = "benchmarks",
    large_deps = {
        "chip_times/%s.py" % script: ["@tokamax//:packages"]
        for script in [
            "accuracy",
            "fit",
            "ranking",
        ]
    },
    deps = [
        "//:smalti",
        "//tests:harness",
    ],
)
