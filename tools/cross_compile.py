"""Compiles the extensions with Zig's Clang, which brings the C and C++ libraries of each system."""

import concurrent.futures
import contextlib
import os
import pathlib
import runpy
import subprocess
import sys

import pybind11

MACOS = "aarch64-macos.14.0"


def manylinux(machine: str) -> str:
  return f"{machine}-linux-gnu.2.28"


def _zig(project: pathlib.Path, *arguments: str) -> None:
  cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
  variables = {f"ZIG_{kind}_CACHE_DIR": f"{cache}/smalti-build/zig" for kind in ("GLOBAL", "LOCAL")}
  # Real paths, so that each of Bazel's links to the package finds the same things in the cache.
  variables["PYTHONPATH"] = os.pathsep.join(map(os.path.realpath, sys.path))
  command = [sys.executable, "-m", "ziglang", "c++", *arguments]
  done = subprocess.run(command, cwd=project, env=os.environ | variables, capture_output=True)
  if done.returncode:
    raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr.decode(errors='replace')}")


def extensions(
  project: pathlib.Path, target: str, python_headers: str, folder: pathlib.Path, level: str = "2"
) -> dict[str, pathlib.Path]:
  """Builds what the project's setup.py lists into `folder`. Gives the files by module name."""
  project = (project / "setup.py").resolve().parent
  with contextlib.chdir(project):
    listed = runpy.run_path("setup.py")["extensions"]()
  # Each extension has its own C++ library on Linux, so none may show it to another.
  exports = folder / "exports.lds"
  exports.write_text("{ global: PyInit_*; local: *; };")
  link = (
    ["-undefined", "dynamic_lookup"]
    if target == MACOS
    else ["-s", f"-Wl,--version-script={exports}"]
  )

  def compile(source: str, includes: list[str]) -> str:
    path, output = pathlib.Path(source), str(folder / f"{source.replace('/', '.')}.o")
    options = [f"-O{level}", "-g0", "-DNDEBUG", "-std=c++17", "-fPIC", "-fvisibility=hidden"]
    options += [
      "-fno-sanitize=undefined",
      *(f"-I{os.path.realpath(project / x)}" for x in includes),
    ]
    if path.name.startswith("_"):
      options += [f"-I{os.path.realpath(x)}" for x in (pybind11.get_include(), python_headers)]
      # pybind11 would share its state, and so exceptions, between extensions of one compiler.
      options += [f'-DPYBIND11_COMPILER_TYPE="smalti{path.stem}"']
      options += ["-idirafter", "/usr/include"]  # Debian's pyconfig.h includes another from there.
    _zig(project, "-target", target, *options, "-c", source, "-o", output)
    return output

  built = {}
  with concurrent.futures.ThreadPoolExecutor(_jobs()) as pool:
    objects = [[pool.submit(compile, s, x.include_dirs) for s in x.sources] for x in listed]
    for extension, parts in zip(listed, objects):
      built[extension.name] = library = folder / f"{extension.name}.so"
      inputs = [part.result() for part in parts]
      _zig(project, "-target", target, "-O2", "-shared", *link, *inputs, "-o", str(library))
  return built


def _jobs() -> int | None:
  return int(os.environ.get("SMALTI_BUILD_JOBS", 0)) or os.cpu_count()
