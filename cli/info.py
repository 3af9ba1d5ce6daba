"""`smalti info`."""

import argparse
import importlib.metadata
import os
import platform

import smalti
from smalti.pallas import chips


def add_arguments(parser: argparse.ArgumentParser) -> None:
  parser.epilog = "Put its output in a bug report."


def _version(package: str) -> str:
  try:
    return importlib.metadata.version(package)
  except importlib.metadata.PackageNotFoundError:
    return "not installed"


def run(options: argparse.Namespace) -> int:
  import llvmlite.binding

  from smalti.jaxlib_ext.system import cores
  from smalti.mosaic.cpu.llvm import target

  host = target.host()
  vector_features = ("avx", "amx", "fma", "f16c", "neon", "sve", "bf16", "dotprod", "i8mm")
  present = (name[1:] for name in host.features.split(",") if name.startswith("+"))
  rows = {
    "smalti": smalti.__version__,
    "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    **{name: _version(name) for name in ("jax", "jaxlib", "numpy", "llvmlite", "libtpu")},
    "LLVM": ".".join(map(str, llvmlite.binding.llvm_version_info)),
    "CPU": f"{host.cpu}, {cores.usable()} cores, {host.vector_bytes * 8}-bit vectors",
    "features": " ".join(sorted(name for name in present if name.startswith(vector_features))),
    **{name: value for name, value in sorted(os.environ.items()) if name.startswith("SMALTI_")},
  }
  for name, value in rows.items():
    print(f"{name:9} {value}")
  print(f"\n{'chip':9} {'device kind':22} cores  memory of a core")
  for chip in chips.CHIPS.values():
    sizes = {"VMEM": chip.vmem_bytes, "SMEM": chip.smem_bytes, "TMEM": chip.tmem_bytes}
    memory = ", ".join(
      f"{n >> 20} MiB {space}" if n >> 20 else f"{n >> 10} KiB {space}"
      for space, n in sizes.items()
      if n
    )
    print(f"{chip.name:9} {chip.device_kind:22} {chip.cores:5}  {memory}")
  return 0
