"""The external repositories: Python, its locked packages, and what Bazel itself expects."""

load(":jax_releases.bzl", "JAX_RELEASES", "jax_repository")

_PIP_INSTALL = ["-m", "pip", "install", "--require-hashes", "--no-deps", "--only-binary=:all:"]

_DESCRIBE_PYTHON = """
import json, sys, sysconfig
abi = "cp%d%d" % sys.version_info[:2]
platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
print(json.dumps({**sysconfig.get_paths(), "wheel_tag": "-".join([abi, abi, platform])}))
"""

def _run(ctx, arguments):
    # The caller's own packages must not pass for installed.
    result = ctx.execute(arguments, timeout = 3600, environment = {"PYTHONPATH": ""})
    if result.return_code:
        fail("%s failed:\n%s%s" % (arguments[0], result.stdout, result.stderr))
    return result.stdout.strip()

def _python_environment(ctx):
    lock = ctx.read(ctx.attr.lock)
    ctx.template("BUILD", ctx.attr._build, {"%{python}": str(ctx.path("venv/bin/python"))})
    ctx.report_progress("Finding Python 3.12 or newer")
    _run(ctx, [_run(ctx, [ctx.path(ctx.attr._find_python)]), "-m", "venv", "venv"])
    python = ctx.path("venv/bin/python")
    ctx.report_progress("Installing the locked packages")
    _run(ctx, [python] + _PIP_INSTALL + ["-r", ctx.path(ctx.attr.lock)])

    paths = json.decode(_run(ctx, [python, "-c", _DESCRIBE_PYTHON]))
    ctx.symlink(paths["include"], "include/python")
    ctx.symlink(paths["purelib"] + "/pybind11/include", "include/pybind11")
    ctx.file("defs.bzl", "WHEEL_TAG = %r\n" % paths["wheel_tag"])

    # Every Python target depends on this file, so a changed environment reruns its tests.
    ctx.file("contents.txt", _run(ctx, [python, "-VV"]) + "\n" + lock, executable = False)

python_environment = repository_rule(
    doc = "A virtual environment from a lock file: the toolchain, and headers for extensions.",
    implementation = _python_environment,
    environ = ["SMALTI_PYTHON"],
    attrs = {
        "lock": attr.label(mandatory = True),
        "_build": attr.label(default = "//tools:python.BUILD"),
        "_find_python": attr.label(default = "//tools:find_python.sh"),
    },
)

_PACKAGES_BUILD = """
py_library(
    name = "packages",
    data = ["contents.txt", "site"],
    imports = ["site"],
    visibility = ["//visibility:public"],
)

cc_library(
    name = "xla_ffi",
    hdrs = glob(["site/jaxlib/include/xla/ffi/**/*.h"], allow_empty = True),
    includes = ["site/jaxlib/include"],
    visibility = ["//visibility:public"],
)
"""

def _python_packages(ctx):
    base = ctx.path(ctx.attr._base)
    ctx.file("contents.txt", ctx.read(ctx.attr._base) + ctx.read(ctx.attr.lock), executable = False)
    python = base.dirname.get_child("venv/bin/python")
    ctx.report_progress("Installing the locked packages")
    _run(ctx, [python] + _PIP_INSTALL + ["--target", "site", "-r", ctx.path(ctx.attr.lock)])
    ctx.file("BUILD", _PACKAGES_BUILD)

python_packages = repository_rule(
    doc = "More locked packages, as `:packages`. Fetched only for a target that depends on them.",
    implementation = _python_packages,
    attrs = {
        "lock": attr.label(mandatory = True),
        "_base": attr.label(default = "@python//:contents.txt"),
    },
)

# conda-forge's build needs the C++ library that comes with it, which is newer than the machine's.
_GOOGLETEST_BUILD = """
cc_library(
    name = "gtest_main",
    testonly = True,
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    linkopts = ["-L{lib}", "-Wl,-rpath,{lib}", "-lgtest_main", "-lgmock", "-lgtest"],
    visibility = ["//visibility:public"],
)
"""

def _googletest(ctx):
    ctx.report_progress("Installing GoogleTest from conda-forge")
    prefix = _run(ctx, [ctx.path(ctx.attr._conda_env), "gtest=" + ctx.attr.version])
    ctx.watch(prefix + "/.complete")  # Installs it again if the user empties their cache.
    ctx.symlink(prefix + "/include", "include")
    ctx.file("BUILD", _GOOGLETEST_BUILD.format(lib = prefix + "/lib"))

googletest = repository_rule(
    doc = "GoogleTest, as conda-forge builds it.",
    implementation = _googletest,
    attrs = {
        "version": attr.string(mandatory = True),
        "_conda_env": attr.label(default = "//tools:conda_env.sh"),
    },
)

def _files(ctx):
    ctx.file("BUILD")
    for path, content in ctx.attr.files.items():
        ctx.file(path, content)

files_repository = repository_rule(
    doc = "A repository of the given files.",
    implementation = _files,
    attrs = {"files": attr.string_dict()},
)

def _forward(*rules):
    return "".join(["def %s(**kwargs):\n    native.%s(**kwargs)\n" % (r, r) for r in rules])

def smalti_repositories():
    """Declares every external repository."""
    python_environment(name = "python", lock = "//tools:requirements/base.txt")
    for name in ["cuda", "flax", "gpt2", "libtpu", "lint", "tokamax", "wheel"]:
        python_packages(name = name, lock = "//tools:requirements/%s.txt" % name)
    for release in JAX_RELEASES:
        lock = "//tools:requirements/jax-%s.txt" % release
        python_packages(name = jax_repository(release), lock = lock)
    googletest(name = "googletest", version = "1.17.0")

    # Bazel's built-in rules load these four, and would otherwise download them.
    files_repository(name = "rules_cc", files = {
        "cc/BUILD": "",
        "cc/defs.bzl": _forward("cc_library", "cc_toolchain", "cc_toolchain_suite"),
    })
    files_repository(name = "rules_python", files = {
        "python/BUILD": "",
        "python/defs.bzl": _forward("py_binary", "py_test"),
    })
    files_repository(name = "bazel_skylib", files = {
        "bzl_library.bzl": "def bzl_library(**kwargs):\n    pass\n",
    })
    files_repository(name = "remote_coverage_tools", files = {
        "BUILD": """package(default_visibility = ["//visibility:public"])
filegroup(name = "coverage_report_generator")
filegroup(name = "lcov_merger")
""",
    })
