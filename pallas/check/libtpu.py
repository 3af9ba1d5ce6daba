"""Asks the TPU's own compiler, if it is installed, whether a kernel compiles.

It runs in a process of its own, which is kept for the next kernel: it takes seconds to load, it
aborts on some kernels, and in this process it would claim a TPU if there is one.
"""

import atexit
import importlib.util
import json
import os
import re
import select
import subprocess
import sys
import threading
from typing import Any

from smalti.pallas.check import jax_lowering, places
from smalti.pallas.chips import Chip
from smalti.pallas.integration import compiler_options, environment
from smalti.pallas.report.diagnostics import Diagnostic, Place

_PATIENCE_SECONDS = 300
# A name, a configuration, and how many dimensions its topologies have.
_TOPOLOGIES = {
  "tpu-v4": ("v4", "megacore", 3),
  "tpu-v5e": ("v5e", "default", 2),
  "tpu-v5p": ("v5p", "default", 3),
  "tpu-v6e": ("v6e", "default", 2),
  "tpu-7x": ("tpu7x", "default", 3),
}


class NotAsked(Exception):
  """Says why there is no verdict."""


_lock = threading.Lock()
_worker: subprocess.Popen[str] | None = None


def complaint(lowered: Any, chip: Chip, devices: int, vmem_limit: int | None) -> str | None:
  """libtpu's error for the program, or None if it compiles."""
  if environment.libtpu() is False:
    raise NotAsked("it is switched off")
  if not _is_installed():
    raise NotAsked("it is not installed; the extra `smalti[tpu]` has it")
  if chip.name not in _TOPOLOGIES:
    raise NotAsked(f"Smalti does not know its name for {chip}")
  name, config, rank = _TOPOLOGIES[chip.name]
  sizes = [2, 2, 1][:rank]
  for doubling in range(max(0, (devices - 1).bit_length() - 2)):
    sizes[-1 - doubling % rank] *= 2
  request = {
    "module": lowered.as_text(debug_info=True),
    "topology": f"{name}:{'x'.join(map(str, sizes))}",
    "config": config,
    "devices": devices,
    "overrides": {} if vmem_limit is None else {compiler_options.VMEM_LIMIT: vmem_limit >> 10},
  }
  with _lock:
    try:
      reply = _exchange(request)
    except BaseException:  # Its answer would be taken for that of the next kernel.
      _stop()
      raise
  if "unavailable" in reply:
    raise NotAsked(f"it did not start: {jax_lowering.summary(reply['unavailable'], 200)}")
  return reply["complaint"]


def _is_installed() -> bool:
  spec = importlib.util.find_spec("libtpu")
  return spec is not None and spec.origin is not None  # A mere folder of that name has no origin.


def _exchange(request: dict[str, Any]) -> dict[str, Any]:
  global _worker
  if _worker is None or _worker.poll() is not None:
    _stop()
    _worker = _start()
  assert _worker.stdin and _worker.stdout
  try:
    print(json.dumps(request), file=_worker.stdin, flush=True)
  except BrokenPipeError:
    raise NotAsked("it did not start") from None
  if not select.select([_worker.stdout], [], [], _PATIENCE_SECONDS)[0]:
    raise NotAsked(f"it gave no answer in {_PATIENCE_SECONDS} s")
  if not (line := _worker.stdout.readline()):
    raise NotAsked(f"it ended with status {_worker.wait()} and no verdict")
  return json.loads(line)


def _start() -> subprocess.Popen[str]:
  env = {name: value for name, value in os.environ.items() if not name.startswith("SMALTI_")}
  env.update(
    TPU_SKIP_MDS_QUERY="1",  # Or it asks a cloud's metadata server.
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    TPU_LOG_DIR="disabled",
    JAX_PLATFORMS="cpu",
    PYTHONPATH=os.pathsep.join(filter(None, sys.path)),
  )
  command = [sys.executable, "-P", "-m", f"{__package__}.libtpu_worker"]
  pipe = subprocess.PIPE
  return subprocess.Popen(
    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env, text=True
  )


@atexit.register
def _stop() -> None:
  global _worker
  if _worker is not None:
    _worker.kill()
    _worker.communicate()
    _worker = None


def diagnostic(text: str, otherwise: Place) -> Diagnostic:
  place = places.of_text(text) or otherwise
  hint = "Rewrite this step with 32-bit values whose last two sizes are multiples of 8 and 128."
  if found := re.search(r"Scoped allocation with size.*?by \S+|Ran out of memory.*?by \S+", text):
    text = f"{found[0]} That includes what the compiler spills."
    hint = "Use smaller blocks, or raise `pltpu.CompilerParams(vmem_limit_bytes=...)`."
  text = re.sub(r"^.*?HLO name `.*?`: ", "", text)
  text = re.split(r"at location:|The MLIR operation involved", text)[0]
  message = f"libtpu refuses the kernel: {jax_lowering.summary(text)}"
  return Diagnostic("error", "libtpu", message, place, hint)
