load("//tools:wheel.bzl", "wheel")

exports_files([
    ".bazelrc",
    "BUILD",
    "docs/primitives.md",
    "pyproject.toml",
])

# The runfiles root is the package `smalti`, so the package's own files are copied there.
_OWN_MODULES = [path.removeprefix("src/smalti/") for path in glob(["src/smalti/*.py"])]

[
    genrule(
        name = "copy_" + file,
        srcs = ["src/smalti/" + file],
        outs = [file],
        cmd = "cp $< $@",
    )
    for file in _OWN_MODULES + ["py.typed"]
]

py_library(
    name = "package",
    srcs = ["__init__.py"],
    data = ["py.typed"],
    visibility = ["//:__subpackages__"],
    deps = [
        "//tools:jax",
        "@python//:packages",
    ],
)

py_library(
    name = "components",
    srcs = _OWN_MODULES,
    deps = [
        "//cli",
        "//jaxlib_ext",
        "//jaxlib_ext/jaxprs",
        "//pallas/check:api",
        "//pallas/integration:switches",
        "//pallas/profile",
        "//xla_spmd",
    ],
)

# What an installation records, so that JAX finds the plugin under Bazel too.
genrule(
    name = "entry_points",
    outs = [
        "smalti.dist-info/METADATA",
        "smalti.dist-info/entry_points.txt",
    ],
    cmd = """
        printf 'Name: smalti\\nVersion: 0\\n' > $(location smalti.dist-info/METADATA)
        printf '[jax_plugins]\\nsmalti = smalti.pallas.integration.plugin\\n' \
            > $(location smalti.dist-info/entry_points.txt)
        printf '[pytest11]\\nsmalti = smalti.pallas.integration.pytest_plugin\\n' \
            >> $(location smalti.dist-info/entry_points.txt)
    """,
)

py_library(
    name = "smalti",
    data = [":entry_points"],
    visibility = ["//:__subpackages__"],
    deps = [":components"],
)

wheel(
    name = "wheel",
    library = ":components",
    metadata = [
        "LICENSE",
        "README.md",
        "pyproject.toml",
    ],
    version = "0.1.0",
    visibility = ["//tools:__pkg__"],
)

filegroup(
    name = "manual",
    srcs = glob(["docs/*"]) + [
        "CHANGELOG.md",
        "LICENSE",
        "README.md",
    ],
    visibility = ["//tools:__pkg__"],
)
