"""Times a workload under one of JAX's interpreters, in a process that can be given up on."""

import json
import os
import subprocess
import sys
import time
from typing import Any

NAMES = ("interpret=True", "InterpretParams")


def run(workload: str, scale: int, interpreter: str, limit: float) -> dict[str, Any]:
  """The fields of a `Timing`. `limit` bounds the whole process, which runs the kernel twice."""
  command = [sys.executable, "-m", __name__, workload, str(scale), interpreter]
  environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "SMALTI_CHIP": ""}
  try:
    done = subprocess.run(command, env=environment, capture_output=True, timeout=limit)
    output, failure = done.stdout, "fails"
  except subprocess.TimeoutExpired as expired:
    output, failure = expired.stdout or b"", f"over {limit:g} s"
  lines = output.splitlines()
  return json.loads(lines[-1]) if lines and lines[-1].startswith(b"{") else {"note": failure}


def _main(name: str, scale: str, interpreter: str) -> None:
  import jax
  from jax.experimental.pallas import tpu as pltpu

  from smalti.cli.bench import catalog, workload
  from smalti.pallas import chips
  from smalti.pallas.compat import interpreters
  from smalti.pallas.integration import virtual_chip

  entry = catalog.WORKLOADS[name]
  chip = chips.CHIPS[entry.chip]
  virtual_chip.show(chip)  # The kernels ask for a chip, but Smalti must not compile them.
  mode: Any = True
  if interpreter != NAMES[0]:
    mode = pltpu.InterpretParams() if chip.platform == "tpu" else interpreters.gpu_parameters()
  job = entry.build(int(scale))
  want = jax.jit(job.plain)(*job.args)
  with pltpu.force_tpu_interpret_mode(mode):
    compiled = jax.jit(job.kernel).lower(*job.args).compile()
  seconds = []
  for _ in range(2):
    began = time.perf_counter()
    got = jax.block_until_ready(compiled(*job.args))
    seconds.append(time.perf_counter() - began)
    print(json.dumps({"seconds": min(seconds), "error": workload.error(got, want)}), flush=True)
    if seconds[0] > 2:  # Warming up can no longer matter.
      break


if __name__ == "__main__":
  _main(*sys.argv[1:])
