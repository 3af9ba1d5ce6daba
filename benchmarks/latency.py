"""How long it takes to get a first result, and what a call costs, beside JAX's own ways."""

import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cli.bench import catalog, measure, results
from smalti.pallas import chips
from smalti.pallas.integration import virtual_chip

ROUNDS = 3
_constants = itertools.count(1)  # Makes each trivial function new to every cache.


def first_result(function: Callable[..., Any], *args: Any) -> float:
  jax.block_until_ready(args)
  began = time.perf_counter()
  jax.block_until_ready(jax.jit(function)(*args))
  return time.perf_counter() - began


def _first_in_new_process(name: str, cache: str | None, strict: bool = False) -> float | None:
  """With no cache folder, under `interpret=True`; None where that cannot run the kernel."""
  entry = catalog.WORKLOADS[name]
  if cache is None:
    virtual_chip.show(chips.CHIPS[entry.chip])
    job = entry.build(1)
    try:
      with pltpu.force_tpu_interpret_mode(True):  # type: ignore[arg-type]
        return first_result(job.kernel, *job.args)
    except Exception:
      return None
  os.environ["SMALTI_CACHE_DIR"] = cache
  jax.devices()
  began = time.perf_counter()
  smalti.enable(entry.chip, strict=strict)  # It imports the compiler, which is part of the wait.
  enabling = time.perf_counter() - began
  job = entry.build(1)
  return enabling + first_result(job.kernel, *job.args)


def workload_row(name: str) -> list[str]:
  times: list[list[float | None]] = [[], [], [], []]
  with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
    for _ in range(ROUNDS):
      with tempfile.TemporaryDirectory() as cache:
        for column, how in zip(times, [(cache,), (cache,), (cache, True), (None,)]):
          column.append(pool.apply(_first_in_new_process, (name, *how)))
    pool.close()
    pool.join()
  best = [min(filter(None, column), default=None) for column in times]
  return [name, *("fails" if seconds is None else f"{seconds * 1e3:.0f}" for seconds in best)]


def trivial_kernel(block: int = 8, steps: int = 1) -> Callable[[jax.Array], jax.Array]:
  constant, spec = next(_constants), pl.BlockSpec((block, 128), lambda i: (i, 0))

  def kernel(x_ref: Any, o_ref: Any) -> None:
    o_ref[...] = x_ref[...] + constant

  result = jax.ShapeDtypeStruct((block * steps, 128), jnp.float32)
  return pl.pallas_call(kernel, result, grid=(steps,), in_specs=[spec], out_specs=spec)


def compile_seconds(make: Callable[[], Callable[..., Any]], rows: int) -> float:
  x, times = jax.ShapeDtypeStruct((rows, 128), jnp.float32), []
  for _ in range(15):
    began = time.perf_counter()
    jax.jit(make()).lower(x).compile()
    times.append(time.perf_counter() - began)
  return statistics.median(times)


def main() -> None:
  names = sys.argv[1:] or list(catalog.WORKLOADS)
  heading = ["First result, ms", "Smalti", "From the disk cache", "Strict", "interpret=True"]
  print(results.markdown(heading, [workload_row(name) for name in names]), end="\n\n", flush=True)

  os.environ["SMALTI_CACHE_DIR"] = "off"
  smalti.enable()
  jit = compile_seconds(lambda: functools.partial(jnp.add, next(_constants)), 8)
  rows = [["`jax.jit` of an addition", f"{jit * 1e3:.1f}", results.times(1)]]
  for block, steps in (8, 1), (8192, 1), (8, 100_000):
    seconds = compile_seconds(functools.partial(trivial_kernel, block, steps), block * steps)
    label = f"Kernel: {steps:,} × {block:,} rows"
    rows.append([label, f"{seconds * 1e3:.1f}", results.times(seconds / jit)])
  print(results.markdown(["Compiling", "ms", "Over `jit`"], rows), end="\n\n")

  x = jnp.ones((8, 128))
  calls = {"kernel": measure.jitted(trivial_kernel(), x), "jit": measure.jitted(lambda x: x, x)}
  jax.tree.map(lambda call: call(), calls)
  kernel, empty = measure.best_times(calls, 10).values()
  print(
    f"A call takes {kernel * 1e6:.1f} µs: {results.times(kernel / empty)} an empty jitted call."
  )


if __name__ == "__main__":
  main()
