"""Packs files that Bazel built into a wheel. setuptools does it, so pyproject.toml holds for both.

Usage: build_wheel.py LAYOUT WHEEL, where LAYOUT maps paths in the project to files, as JSON.
"""

import contextlib
import json
import os
import pathlib
import shutil
import sys
import tempfile
import warnings

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel


class _BinaryDistribution(setuptools.Distribution):
  def has_ext_modules(self) -> bool:
    return True


def build(layout: dict[str, str], wheel: pathlib.Path) -> None:
  """The name of `wheel` gives its tags."""
  os.environ["SOURCE_DATE_EPOCH"] = "315532800"  # The same inputs give the same bytes.
  # bdist_wheel uses that command itself; setuptools' own build backend silences it too.
  warnings.filterwarnings("ignore", "setup.py install is deprecated")

  class Tagged(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
      python, abi, platform = wheel.stem.split("-")[-3:]
      return python, abi, platform

  with tempfile.TemporaryDirectory() as folder:
    project = pathlib.Path(folder)
    for path, source in layout.items():
      (project / path).parent.mkdir(parents=True, exist_ok=True)
      shutil.copyfile(source, project / path)
    with contextlib.chdir(project):
      setuptools.setup(
        script_args=["--quiet", "bdist_wheel"],
        cmdclass={"bdist_wheel": Tagged},
        distclass=_BinaryDistribution,
        package_dir={"": "src"},
        packages=setuptools.find_namespace_packages("src"),
        package_data={"": ["*"]},
      )
    (built,) = project.glob("dist/*.whl")
    if built.name != wheel.name:
      sys.exit(f"Built {built.name}, but BUILD expects {wheel.name}. Update its version.")
    shutil.copyfile(built, wheel)


if __name__ == "__main__":
  build(json.loads(sys.argv[1]), pathlib.Path(sys.argv[2]))
