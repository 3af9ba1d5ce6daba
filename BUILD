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

_METADATA = [
    "LICENSE",
    "README.md",
    "pyproject.toml",
]

_VERSION = "0.1.0"

# For this machine.
wheel(
    name = "wheel",
    library = ":components",
    metadata = _METADATA,
    version = _VERSION,
)

# For any Linux with glibc 2.28. It fetches Zig, so it is built only when named.
wheel(
    name = "manylinux_wheel",
    cc_sources = [":extension_sources"],
    library = ":components",
    metadata = _METADATA,
    tags = ["manual"],
    tool = "//tools:build_manylinux_wheel",
    version = _VERSION,
    visibility = ["//tools:__pkg__"],
)

filegroup(
    name = "extension_sources",
    srcs = [
        "setup.py",
        "//jaxlib_ext:sources",
        "//mosaic:sources",
        "//pallas:sources",
        "//xla_spmd:sources",
    ],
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
