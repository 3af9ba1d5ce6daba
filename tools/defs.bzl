"""Macros that make a folder's targets from its file names. setup.py follows the same rules."""

_COPTS = ["-std=c++17", "-fvisibility=hidden", "-Wall", "-Wno-sign-compare"]
_DATA = ["**/*.css", "**/*.html", "**/*.js", "**/*.json", "**/*.pyi"]

def _glob(include, exclude = []):
    return native.glob(include, exclude = exclude, allow_empty = True)

def _folder(path):
    """The folder of a path, with its slash; empty at the top of the package."""
    return path[:path.rfind("/") + 1]

def _py_test(name, src, deps, env = {"JAX_PLATFORMS": "cpu"}, **kwargs):
    native.py_test(
        name = name,
        srcs = [src],
        main = src,
        timeout = "long",
        # libtpu would otherwise ask a cloud metadata server.
        env = env | {"SMALTI_VERIFY": "1", "TPU_SKIP_MDS_QUERY": "1"},
        deps = deps + ["//tools:test_site"],
        **kwargs
    )

def _py_tests(pattern, deps, **kwargs):
    tests = {src.removesuffix(".py"): src for src in _glob([pattern])}
    for name, src in tests.items():
        _py_test(name, src, deps, **kwargs)
    return tests

def _cc_targets(deps):
    """Declares the package's C++ libraries, tests and extensions, and returns the last."""
    bindings = [src for src in _glob(["**/_*.cc"]) if not src.endswith("_test.cc")]

    # A source belongs to the nearest folder above it that has bindings.
    folders = sorted({_folder(src): None for src in bindings} | {"": None}, reverse = True)
    owner = {src: [f for f in folders if src.startswith(f)][0] for src in _glob(["**/*.cc"])}
    for folder in {f: None for f in owner.values()}:
        native.cc_library(
            name = folder + "cc",
            srcs = [
                src
                for src in owner
                if owner[src] == folder and src not in bindings and not src.endswith("_test.cc")
            ],
            hdrs = _glob(["**/*.h"]),
            copts = _COPTS,
            linkopts = ["-pthread"],
            linkstatic = True,
            alwayslink = True,
            deps = deps,
        )
    for src in _glob(["**/*_test.cc"]):
        native.cc_test(
            name = src.removesuffix("_test.cc") + "_cc_test",  # foo_test may be Python's.
            srcs = [src],
            copts = _COPTS,
            deps = [owner[src] + "cc", "@googletest//:gtest_main"],
        )
    extensions = {src.removesuffix(".cc") + ".so": src for src in bindings}
    for name, src in extensions.items():
        native.cc_binary(
            name = name,
            srcs = [src],
            copts = _COPTS,
            linkopts = select({
                "@platforms//os:macos": ["-undefined", "dynamic_lookup"],
                "//conditions:default": [],
            }),
            linkshared = True,
            deps = [owner[src] + "cc", "@python//:pybind11"],
        )
    return list(extensions)

def sources():
    """Every file at or below this package, for the test of imports and for Zig."""
    below = native.subpackages(include = ["**"], allow_empty = True)
    native.filegroup(
        name = "sources",
        srcs = _glob(["BUILD", "**/*.cc", "**/*.h", "**/*.py", "**/*.pyi"]) +
               ["//%s/%s:sources" % (native.package_name(), folder) for folder in below],
        visibility = ["//:__subpackages__"],
    )

def smalti_library(name, srcs, visibility, deps = []):
    """Some modules of a package, set apart because they lie above or below the rest.

    Args:
      name: the library's name.
      srcs: the modules, which `smalti_package` then excludes.
      visibility: who may import them.
      deps: every library that they import.
    """
    native.py_library(name = name, srcs = srcs, visibility = visibility, deps = deps + [":init"])

def smalti_package(name, visibility, deps = [], exclude = [], cc_deps = [], test_deps = []):
    """A folder's Python library, its extensions, and a test for each `*_test.{py,cc}`.

    Args:
      name: the library's name, which is the folder's.
      visibility: who may import it.
      deps: every library that it imports.
      exclude: the modules that are in a `smalti_library`.
      cc_deps: the headers that its C++ may include, beyond its own.
      test_deps: what its Python tests import, beyond the library and what that needs.
    """

    # Python runs the `__init__.py` of each folder on the way to a module.
    parent = _folder(native.package_name()).removesuffix("/")
    native.py_library(
        name = "init",
        srcs = ["__init__.py"],
        visibility = [":__subpackages__"],
        deps = ["//%s:init" % parent if parent else "//:package"],
    )
    native.py_library(
        name = name,
        srcs = _glob(["**/*.py"], exclude = exclude + ["**/*_test.py", "**/*_test_util.py"]),
        data = _glob(_DATA) + _cc_targets(cc_deps),
        visibility = visibility,
        deps = deps + [":init"],
    )
    native.py_library(
        name = "test_util",
        srcs = _glob(["**/*_test_util.py"]),
        visibility = ["//:__subpackages__"],
        deps = [name] + test_deps,
    )
    _py_tests("**/*_test.py", ["test_util"])
    sources()

def suite(name, deps, hardware = None, tags = []):
    """The tests in the folder `name`, and a test suite of that name.

    Args:
      name: the folder.
      deps: what the tests import.
      hardware: "tpu" or "gpu" gives each test a twin, from the same source, that needs the device.
      tags: for the suite and each test.
    """
    tests = _py_tests(name + "/**/*_test.py", deps, tags = tags)
    twins = {test + "_on_" + hardware: src for test, src in tests.items()} if hardware else {}
    for twin, src in twins.items():
        _py_test(
            twin,
            src,
            ["//tools:hardware_plugin"] + deps,  # First, since it may bring its own release of JAX.
            env = {"SMALTI_TEST_HARDWARE": "1"},
            # A device serves one process at a time, and its presence is no input to the cache.
            tags = tags + ["requires-" + hardware, "exclusive", "external", "local"],
        )

    # Bazel takes an empty suite to mean every test of the package.
    if tests:
        native.test_suite(name = name, tests = list(tests) + list(twins), tags = tags)

def scripts(name, deps, large_deps = {}):
    """A binary for each script of the package, a test for each `*_test.py`, and a library of all.

    Args:
      name: the library's name.
      deps: what the scripts import.
      large_deps: by script, packages that are fetched only when it is asked for by name.
    """
    sources = _glob(["**/*.py"], exclude = ["**/*_test.py"])
    native.py_library(name = name, srcs = sources, deps = deps, visibility = ["//tests:__pkg__"])
    for src in sources:
        if not src.endswith("__init__.py"):
            native.py_binary(
                name = src.removesuffix(".py"),
                srcs = [src],
                main = src,
                tags = ["manual"] if src in large_deps else [],
                deps = large_deps.get(src, []) + [name],  # First, as they may bring their own JAX.
            )
    _py_tests("**/*_test.py", [name])
