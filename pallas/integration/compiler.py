"""Takes a lowered kernel to loaded machine code, through the cache."""

import functools
import hashlib
import os
import pathlib
import sys
import time

import llvmlite

from smalti import jaxlib_ext, mosaic
from smalti.jaxlib_ext import jit, program
from smalti.mosaic import ir
from smalti.mosaic.cpu import pipeline
from smalti.mosaic.cpu.llvm import compile, target
from smalti.mosaic.ir import printer
from smalti.pallas.integration import environment, progress


@functools.cache
def _compiler_digest() -> bytes:
  """Changes with any of the code that turns tile IR into machine code or calls the result."""
  digest = hashlib.sha256(llvmlite.__version__.encode())
  for package in mosaic, jaxlib_ext:
    for folder, _, names in sorted(os.walk(package.__path__[0])):
      for name in sorted(names):
        if name.endswith((".py", ".so")) and not name.endswith("_test.py"):
          digest.update(pathlib.Path(folder, name).read_bytes())
  return digest.digest()


def load(kernel: ir.Kernel) -> jit.Kernel:
  """Consumes `kernel`, which the passes change in place."""
  began, host = time.perf_counter(), target.host()
  content = f"{host}\n{printer.to_text(kernel, locations=True)}".encode(errors="replace")
  key = hashlib.sha256(_compiler_digest() + content).hexdigest()[:40]

  def generate() -> jit.Program:
    text = pipeline.to_llvm(kernel, host, key[:8], verify=environment.flag("SMALTI_VERIFY"))
    collective = kernel.collective
    program.check_scratch(f"`{kernel.name}` at {kernel.loc}", kernel.arena_bytes)
    return jit.Program(
      compile.to_object(text, host),
      arena_bytes=kernel.arena_bytes,
      zeroed=tuple(kernel.zeroed),
      max_workers=1 if collective else min(kernel.max_workers, 1 << 16),
      name=kernel.name,
      collective=collective,
      awaited=tuple(kernel.awaited),
      disabled_features=tuple(sorted(host.disabled)),
    )

  if os.environ.get("SMALTI_DUMP"):  # A dump is wanted even of a kernel that is in the cache.
    generate = functools.cache(generate)
    generate()
  with progress.announced_if_slow(f"still compiling kernel `{kernel.name}` ({kernel.loc})"):
    loaded = jit.load(key, generate)
  if environment.flag("SMALTI_LOG"):
    how = {"generated": "compiled", "disk": "loaded from the cache", "process": "reused"}
    elapsed = f"{(time.perf_counter() - began) * 1e3:.0f} ms"
    line = f"smalti: {how[loaded.origin]} kernel `{kernel.name}` ({kernel.loc}) in {elapsed}"
    print(line, file=sys.stderr, flush=True)
  return loaded
