load("//tools:defs.bzl", "sources", "suite")

sources()

py_library(
    name = "harness",
    srcs = glob(
        ["**/*.py"],
        exclude = ["**/*_test.py"],
    ),
    visibility = ["//benchmarks:__pkg__"],
    deps = [
        "//:smalti",
        "//jaxlib_ext:test_util",
        "//mosaic:test_util",
        "//mosaic/layout:test_util",
        "//pallas/check:test_util",
        "//pallas/compat:test_util",
        "//xla_spmd:test_util",
    ],
)

py_binary(
    name = "kernel_fuzzer",
    srcs = ["cpu/kernel_fuzzer.py"],
    env = {"JAX_PLATFORMS": "cpu"},
    deps = [":harness"],
)

suite(
    name = "cpu",
    deps = [":harness"],
)

suite(
    name = "tpu",
    hardware = "tpu",
    deps = [":harness"],
)

suite(
    name = "gpu",
    hardware = "gpu",
    deps = [":harness"],
)

suite(
    name = "spmd",
    deps = [":harness"],
)

# These need large packages, which are fetched only when the suite is asked for by name.
[
    suite(
        name = name,
        tags = ["manual"],
        deps = [
            # First, since it may bring its own release of JAX.
            "@%s//:packages" % name,
            ":harness",
        ],
    )
    for name in [
        "libtpu",
        "tokamax",
    ]
]

suite(
    name = "flax",
    tags = ["manual"],
    deps = [
        "@flax//:packages",  # First, as above.
        ":harness",
        "//examples",
    ],
)
