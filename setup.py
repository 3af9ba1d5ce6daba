"""Builds Smalti without Bazel, by the same rules about file names as tools/defs.bzl."""

import importlib.util
import os
import pathlib

import setuptools
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools.command.build_py import build_py

COMPONENTS = ("cli", "jaxlib_ext", "mosaic", "pallas", "xla_spmd")
DATA = ["*.css", "*.html", "*.js", "*.json", "*.pyi", "py.typed"]


def find(pattern: str) -> list[pathlib.Path]:
  found = (path for name in COMPONENTS for path in pathlib.Path(name).rglob(pattern))
  return sorted(path for path in found if not path.stem.endswith("_test"))


def module_name(path: pathlib.Path) -> str:
  return ".".join(("smalti", *path.with_suffix("").parts))


def extensions() -> list[Pybind11Extension]:
  """One for each `_name.cc`, with every source that no nearer one owns."""
  jaxlib = importlib.util.find_spec("jaxlib")
  if jaxlib is None or jaxlib.origin is None:
    raise SystemExit("Building Smalti needs jaxlib, for its headers.")
  bindings = {path.parent: path for path in find("_*.cc")}
  sources: dict[pathlib.Path, list[str]] = {path: [] for path in bindings.values()}
  for source in find("*.cc"):
    if owners := [bindings[folder] for folder in source.parents if folder in bindings]:
      sources[owners[0]].append(str(source))
  return [
    Pybind11Extension(
      module_name(path),
      files,
      depends=[str(header) for header in find("*.h")],
      include_dirs=[".", str(pathlib.Path(jaxlib.origin).parent / "include")],
      cxx_std=17,
      extra_compile_args=["-O2", "-pthread"],
      extra_link_args=["-pthread"],
    )
    for path, files in sources.items()
  ]


class BuildWithoutTests(build_py):
  def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
    modules = super().find_package_modules(package, package_dir)
    return [m for m in modules if not m[1].endswith(("_test", "_test_util"))]


def main() -> None:
  # Before 13.3, macOS's C++ library cannot print a float. A wheel's tag has only the major version.
  os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", "14.0")
  folders = {module_name(path.parent) for glob in ("*.py", *DATA) for path in find(glob)}
  with ParallelCompile("SMALTI_BUILD_JOBS"):
    setuptools.setup(
      package_dir={"": "src"},
      packages=["smalti", *sorted(folders)],
      package_data={"": DATA},
      ext_modules=extensions(),
      cmdclass={"build_py": BuildWithoutTests},
      # Not `build`, which is the file BUILD where names ignore case.
      options={"build": {"build_base": ".build"}},
    )


if __name__ == "__main__":  # tools/cross_compile.py reads the extensions from here.
  main()
