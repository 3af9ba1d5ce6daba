"""How speed and memory change with the block size and the problem's size."""

import ctypes
import multiprocessing
import pathlib
from collections.abc import Mapping

import jax
import numpy as np

import smalti
from smalti.cli.bench import measure, results, tpu_kernels
from smalti.cli.bench.workload import Workload, error

ROUNDS = 10


def rates(jobs: Mapping[str, Workload]) -> dict[str, float]:
  """GFLOP/s of each job, timed in turns, after checking its result."""
  runs = {name: measure.jitted(job.kernel, *job.args) for name, job in jobs.items()}
  for name, job in jobs.items():
    if error(runs[name](), jax.jit(job.plain)(*job.args)) > job.tolerance:
      raise SystemExit(f"{name} is wrong")
  return {name: jobs[name].flops / s / 1e9 for name, s in measure.best_times(runs, ROUNDS).items()}


def compare(title: str, jobs: Mapping[str, Workload]) -> None:
  found = rates(jobs)
  rows = [
    [name, f"{rate:.0f}", f"{rate / max(found.values()):.0%}"] for name, rate in found.items()
  ]
  print(results.markdown([title, "GFLOP/s", "Of the best"], rows), end="\n\n", flush=True)


def peak_bytes() -> int:
  status = pathlib.Path("/proc/self/status").read_text()
  return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def extra_memory(length: int) -> float:
  """The MB by which attention raises a new process's peak, beyond its operands and result."""
  with smalti.enabled("tpu-v5e"):
    kernel = tpu_kernels.flash_attention(1).kernel
    x = jax.device_put(np.full((1, 1, length, 128), 0.1, np.float32))
    compiled = jax.jit(kernel).lower(x, x, x).compile()
    x.block_until_ready()
    ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse what compiling has freed.
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak_bytes()
    result = compiled(x, x, x).block_until_ready()
  return (peak_bytes() - before - result.nbytes) / 1e6


def main() -> None:
  with multiprocessing.get_context("spawn").Pool(1) as pool:
    extra = pool.apply(extra_memory, (16384,))
    pool.close()
    pool.join()
  smalti.enable("tpu-v5e")
  blocks = 128, 256, 512, 1024
  matmuls = {f"2048³, blocks of {n}": tpu_kernels.matmul(4, block=n) for n in blocks}
  odd = {f"{8 * n}³, blocks of {n}": tpu_kernels.matmul(n / 64, block=n) for n in (250, 259)}
  compare("matmul", matmuls | odd)
  compare("attention", {f"blocks of {n}": tpu_kernels.flash_attention(4, block=n) for n in blocks})
  sizes = {"1× the work": 2, "9× the work": 6, "16× the work": 8}
  compare("attention", {name: tpu_kernels.flash_attention(s) for name, s in sizes.items()})
  print(f"Attention over 16,384 tokens takes {extra:.1f} MB beyond its operands and result.")


if __name__ == "__main__":
  main()
