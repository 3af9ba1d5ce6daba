"""Installs Smalti beside a JAX, outside the checkout: `./bazelw run //tools:check_install`.

Under the oldest Python and JAX and under the newest, the manylinux wheel and the git URL must each
install without changing a package that is there, hold the same files, and pass try_installed.py.
pip builds the last commit, so commit first.
"""

import glob
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator

from smalti.tools import build_manylinux_wheel

# Python's version, and JAX's.
_ENVIRONMENTS = ("3.11", "0.10.2"), ("3.13", "0.12.2")
_METADATA = "LICENSE", "README.md", "pyproject.toml"
_HEADERS = "import sysconfig; print(sysconfig.get_path('include'))"


def _python(version: str, checkout: pathlib.Path) -> str:
  """From PATH, pyenv or conda-forge. Each is run, because a pyenv shim may be there and fail."""
  pyenv = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
  found = [
    shutil.which(f"python{version}"),
    *glob.glob(f"{pyenv}/versions/{version}.*/bin/python3"),
  ]
  probe = "import ensurepip, os, sysconfig; os.stat(sysconfig.get_path('include') + '/Python.h')"
  for python in filter(None, found):
    if not subprocess.run([python, "-c", probe], capture_output=True).returncode:
      return python
  command = [str(checkout / "tools/conda_env.sh"), f"python={version}"]
  return subprocess.check_output(command, text=True).strip() + "/bin/python3"


def _retarget(
  wheel: pathlib.Path, version: str, headers: str, checkout: pathlib.Path, folder: pathlib.Path
) -> pathlib.Path:
  """The wheel that Bazel would have built under another Python."""
  with zipfile.ZipFile(wheel) as archive:
    names = [n for n in archive.namelist() if n.startswith("smalti/") and not n.endswith(".so")]
    layout = {f"src/{name}": archive.extract(name, folder / "files") for name in names}
  layout |= {name: str(checkout / name) for name in _METADATA}
  name, release, _, _, platform = wheel.name.split("-")
  abi = "cp" + version.replace(".", "")
  built = folder / "-".join([name, release, abi, abi, platform])
  build_manylinux_wheel.build(checkout, layout, headers, built)
  return built


def _files(folder: pathlib.Path) -> set[str]:
  """The names in the installed package, without the ABI tag that setuptools gives an extension."""
  (package,) = folder.glob("venv/lib/*/site-packages/smalti")
  paths = (p for p in package.rglob("*") if p.is_file() and p.suffix != ".pyc")
  names = (str(path.relative_to(package)) for path in paths)
  return {name.partition(".")[0] + ".so" if name.endswith(".so") else name for name in names}


def _check(version: str, jax: str, wheel: pathlib.Path, folder: pathlib.Path) -> None:
  checkout = pathlib.Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
  subprocess.run([_python(version, checkout), "-m", "venv", folder / "venv"], check=True)

  def run(program: str, *arguments: str) -> str:
    env = os.environ | {"SMALTI_CACHE_DIR": "off"}
    command = [f"{folder}/venv/bin/{program}", *arguments]
    return subprocess.check_output(command, cwd=folder, env=env, text=True).strip()

  install = "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"
  run(*install, f"jax=={jax}", f"jaxlib=={jax}")
  before = set(run("pip", "freeze").splitlines())

  def sources() -> Iterator[str]:
    yield "git+" + checkout.as_uri()
    yield str(_retarget(wheel, version, run("python", "-c", _HEADERS), checkout, folder))

  files = []
  for source in sources():
    run(*install, source)
    if changed := before - set(run("pip", "freeze").splitlines()):
      sys.exit(f"Installing {source} replaced {', '.join(sorted(changed))}.")
    print(
      f"From {source}:\n  {run('python', str(checkout / 'tools/try_installed.py'))}", flush=True
    )
    run("smalti", "info")
    files.append(_files(folder))
    run("pip", "uninstall", "--quiet", "--yes", "smalti")
  if differing := files[0] ^ files[1]:
    sys.exit("In only one of the installations:\n  " + "\n  ".join(sorted(differing)))
  print(f"Under Python {version}, both hold the same {len(files[0])} files.", flush=True)


def main() -> None:
  wheel = pathlib.Path(sys.argv[1]).absolute()
  os.environ.pop("PYTHONPATH", None)
  for version, jax in _ENVIRONMENTS:
    with tempfile.TemporaryDirectory() as folder:
      _check(version, jax, wheel, pathlib.Path(folder))


if __name__ == "__main__":
  main()
