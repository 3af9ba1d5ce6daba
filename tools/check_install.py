"""Installs Smalti both ways, outside the checkout: `./bazelw run //tools:check_install`.

Bazel's wheel and the one that pip builds from the git URL must hold the same files, and each must
run a kernel. pip builds the last commit, so commit first.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import venv
import zipfile

_SMOKE_TEST = """
import importlib, pkgutil
import jax, numpy as np
from jax.experimental import pallas as pl

assert jax.default_backend() == "tpu", "the plugin did not start"
import smalti
for module in pkgutil.walk_packages(smalti.__path__, "smalti."):
  if not module.name.endswith("__main__"):
    importlib.import_module(module.name)

def double(x_ref, o_ref):
  o_ref[...] = x_ref[...] * 2

x = np.arange(1024, dtype=np.float32).reshape(8, 128)
out = pl.pallas_call(double, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
np.testing.assert_array_equal(out, x * 2)
"""


def _files(wheel: pathlib.Path) -> set[str]:
  """Its file names, without the ABI tag that setuptools gives an extension."""
  with zipfile.ZipFile(wheel) as archive:
    names = archive.namelist()
  return {name.partition(".")[0] + ".so" if name.endswith(".so") else name for name in names}


def main() -> None:
  from_bazel = pathlib.Path(sys.argv[1]).absolute()
  url = "git+" + pathlib.Path(os.environ["BUILD_WORKSPACE_DIRECTORY"]).as_uri()
  os.environ.pop("PYTHONPATH", None)
  with tempfile.TemporaryDirectory() as folder:
    os.environ.update(SMALTI_CACHE_DIR=f"{folder}/cache", JAX_PLATFORMS="cpu")
    venv.create(f"{folder}/venv", with_pip=True, symlinks=True)

    def run(program: str, *arguments: str, **variables: str) -> None:
      command = [f"{folder}/venv/bin/{program}", *arguments]
      subprocess.run(command, cwd=folder, env=os.environ | variables, check=True)

    run("pip", "wheel", "--quiet", "--no-deps", url)
    (from_git,) = pathlib.Path(folder).glob("*.whl")
    if differing := _files(from_bazel) ^ _files(from_git):
      sys.exit("In only one of the wheels:\n  " + "\n  ".join(sorted(differing)))
    print(f"Both wheels hold the same {len(_files(from_git))} files.", flush=True)

    for source, wheel in (("Bazel", from_bazel), ("git", from_git)):
      run("pip", "uninstall", "--quiet", "--quiet", "--yes", "smalti")
      run("pip", "install", "--quiet", str(wheel))
      run("python", "-c", _SMOKE_TEST, SMALTI_CHIP="tpu-v5e")
      print(f"The wheel from {source} works.", flush=True)
    run("smalti", "info")


if __name__ == "__main__":
  main()
