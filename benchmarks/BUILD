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
    } | {"ragged_gather.py": ["@tokamax//:packages"]},
    deps = [
        "//:smalti",
        "//tests:harness",
    ],
)
