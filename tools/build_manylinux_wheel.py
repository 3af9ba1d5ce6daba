"""Builds a wheel that runs on any Linux with glibc 2.28, and has auditwheel confirm it.

Usage as for build_wheel.py, from the top of the project, with no extension in LAYOUT.
"""

import json
import os
import pathlib
import platform
import subprocess
import sys
import sysconfig
import tempfile

from smalti.tools import build_wheel, cross_compile


def build(
  project: pathlib.Path, layout: dict[str, str], python_headers: str, wheel: pathlib.Path
) -> None:
  if sys.platform != "linux":
    sys.exit("A manylinux wheel is built on Linux. Here, build `wheel`.")
  with tempfile.TemporaryDirectory() as folder:
    target = cross_compile.manylinux(platform.machine())
    built = cross_compile.extensions(project, target, python_headers, pathlib.Path(folder))
    extensions = {f"src/{name.replace('.', '/')}.so": str(file) for name, file in built.items()}
    build_wheel.build(layout | extensions, wheel)
  _audit(wheel)


def _audit(wheel: pathlib.Path) -> None:
  command = [sys.executable, "-m", "auditwheel", "show", "--json", str(wheel)]
  report = json.loads(
    subprocess.check_output(command, env={"PYTHONPATH": os.pathsep.join(sys.path)})
  )
  kind, *version = report["overall_tag"].split("_")[:3]
  if kind != "manylinux" or list(map(int, version)) > [2, 28]:
    sys.exit(f"auditwheel refuses {wheel.name}:\n{json.dumps(report, indent=2)}")
  print(f"auditwheel finds {wheel.name} consistent with {report['overall_tag']}.", flush=True)


if __name__ == "__main__":
  headers = sysconfig.get_path("include")
  build(pathlib.Path.cwd(), json.loads(sys.argv[1]), headers, pathlib.Path(sys.argv[2]))
