load(":jax_releases.bzl", "JAX_RELEASES", "jax_repository")

package(default_visibility = ["//:__subpackages__"])

[
    config_setting(
        name = "jax-" + release,
        define_values = {"jax": release},
    )
    for release in JAX_RELEASES
]

alias(
    name = "jax",
    actual = select(
        {":jax-" + release: "@%s//:packages" % jax_repository(release) for release in JAX_RELEASES} |
        {"//conditions:default": "@%s//:packages" % jax_repository(JAX_RELEASES[-1])},
    ),
)

# XLA loads an extension that was built against older headers, and refuses one built against newer.
alias(
    name = "xla_ffi",
    actual = "@%s//:xla_ffi" % jax_repository(JAX_RELEASES[0]),
)

py_library(
    name = "test_site",
    testonly = True,
    srcs = ["test_site/sitecustomize.py"],
    imports = ["test_site"],
)

sh_binary(
    name = "sanitized",
    srcs = ["sanitized.sh"],
)

[
    config_setting(
        name = hardware,
        define_values = {"hardware": hardware},
    )
    for hardware in [
        "gpu",
        "tpu",
    ]
]

py_library(
    name = "hardware_plugin",
    deps = select({
        ":gpu": ["@cuda//:packages"],
        ":tpu": ["@libtpu//:packages"],
        "//conditions:default": [],
    }),
)

py_binary(
    name = "build_wheel",
    srcs = ["build_wheel.py"],
    deps = ["@python//:packages"],
)

py_library(
    name = "cross_compile",
    srcs = ["cross_compile.py"],
    tags = ["manual"],
    deps = [
        "@%s//:packages" % jax_repository(JAX_RELEASES[0]),  # For its headers.
        "@python//:packages",
        "@wheel//:packages",
    ],
)

py_test(
    name = "cross_compile_test",
    timeout = "eternal",
    srcs = ["cross_compile_test.py"],
    data = ["//:extension_sources"],
    tags = [
        "manual",
        "no-sandbox",
    ],
    deps = [":cross_compile"],
)

py_binary(
    name = "build_manylinux_wheel",
    srcs = [
        "build_manylinux_wheel.py",
        "build_wheel.py",
    ],
    tags = ["manual"],
    deps = [":cross_compile"],
)

py_binary(
    name = "check_install",
    srcs = ["check_install.py"],
    args = ["$(rootpath //:manylinux_wheel)"],
    data = ["//:manylinux_wheel"],
    tags = ["manual"],
    deps = [":build_manylinux_wheel"],
)

py_binary(
    name = "lint",
    srcs = ["lint.py"],
    tags = ["manual"],
    deps = [
        ":jax",
        "@lint//:packages",
    ],
)

py_test(
    name = "count_tests_test",
    size = "small",
    srcs = [
        "count_tests.py",
        "count_tests_test.py",
    ],
    deps = ["@python//:packages"],
)

py_test(
    name = "imports_test",
    size = "small",
    srcs = [
        "build_graph.py",
        "imports_test.py",
    ],
    data = [
        "defs.bzl",
        "//:BUILD",
        "//cli:sources",
        "//examples:sources",
        "//jaxlib_ext:sources",
        "//mosaic:sources",
        "//pallas:sources",
        "//tests:sources",
        "//xla_spmd:sources",
    ],
    deps = ["@python//:packages"],
)

py_test(
    name = "jax_releases_test",
    size = "small",
    srcs = ["jax_releases_test.py"],
    data = glob(["requirements/jax-*.txt"]) + [
        "jax_releases.bzl",
        "//:.bazelrc",
        "//:manual",
        "//:pyproject.toml",
    ],
    deps = ["//:smalti"],
)

py_binary(
    name = "primitive_table",
    srcs = ["primitive_table.py"],
    deps = ["//:smalti"],
)

py_test(
    name = "primitive_table_test",
    srcs = [
        "primitive_table.py",
        "primitive_table_test.py",
    ],
    data = ["//:docs/primitives.md"],
    env = {"JAX_PLATFORMS": "cpu"},
    deps = [
        "//:smalti",
        "//pallas/compat:test_util",
    ],
)

py_test(
    name = "docs_test",
    timeout = "long",
    srcs = ["docs_test.py"],
    data = ["//:manual"],
    env = {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
    },
    deps = [
        ":test_site",
        "//:smalti",
    ],
)
