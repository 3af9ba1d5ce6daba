"""Runs ruff, clang-format and mypy on the checkout: `./bazelw run //tools:lint [-- --fix]`."""

import argparse
import os
import pathlib
import subprocess
import sys

import clang_format
import jax


def _tracked(*patterns: str) -> list[str]:
  listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
  return [f for f in subprocess.check_output(listing, text=True).splitlines() if os.path.exists(f)]


def _commands(fix: bool) -> dict[str, list[str]]:
  module = [sys.executable, "-m"]
  format_cc = [sys.executable, "-c", "import clang_format; clang_format.clang_format()"]
  format_cc += ["-i"] if fix else ["--dry-run", "--Werror"]
  commands = {
    "ruff check": [*module, "ruff", "check", *(["--fix"] if fix else [])],
    "ruff format": [*module, "ruff", "format", *([] if fix else ["--check"])],
    "clang-format": [*format_cc, *_tracked("*.cc", "*.h")],
    "mypy": [*module, "mypy"],
  }
  # One run a folder, because scripts in different folders may share a name.
  for folder in ("benchmarks", "examples", "tools"):
    if scripts := [f for f in _tracked(f"{folder}/*.py") if not f.endswith("_test.py")]:
      commands[f"mypy {folder}"] = [*module, "mypy", *scripts]
  return commands


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's safe fixes")
  fix = parser.parse_args().fix
  # Only the linters and JAX: mypy would take Bazel's copy of the sources for an installed package.
  packages = (pathlib.Path(module.__file__ or "").resolve() for module in (clang_format, jax))
  os.environ["PYTHONPATH"] = os.pathsep.join(str(file.parents[1]) for file in packages)
  os.chdir(os.environ["BUILD_WORKSPACE_DIRECTORY"])
  failed = []
  for name, command in _commands(fix).items():
    print(f"== {name}", flush=True)
    if subprocess.run(command).returncode:
      failed.append(name)
  if failed:
    sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
  main()
