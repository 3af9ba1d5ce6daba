# The BUILD file of @python; repositories.bzl fills in the interpreter's path.

load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

exports_files(["contents.txt"])

py_runtime(
    name = "runtime",
    interpreter_path = "%{python}",
    python_version = "PY3",
    stub_shebang = "#!%{python}",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)

py_library(
    name = "packages",
    data = ["contents.txt"],
)

cc_library(
    name = "pybind11",
    hdrs = glob([
        "include/pybind11/**/*.h",
        "include/python/**/*.h",
    ]),
    includes = [
        "include/pybind11",
        "include/python",
    ],
)
