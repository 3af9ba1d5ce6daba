"""How compile time grows with a kernel that Python has unrolled, beside the time to trace it."""

import argparse
import functools
import multiprocessing
import os
import random
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cli.bench import results

_Call = tuple[Callable[..., Any], list[jax.ShapeDtypeStruct]]
_IN_HBM, _IN_SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)


def _array(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(shape, dtype)


def copies(count: int, *, looked_up: bool = False) -> _Call:
  """Starts a copy of each page, and then waits for each."""

  def kernel(table: Any, pages: Any, out: Any, done: Any) -> None:
    sources = (pages.at[table[i] if looked_up else i] for i in range(count))
    started = [pltpu.async_copy(page, out.at[i], done) for i, page in enumerate(sources)]
    for copy in started:
      copy.wait()

  x, scratch = _array(count, 8, 128), [pltpu.SemaphoreType.DMA]
  specs = [_IN_SMEM, _IN_HBM]
  call = pl.pallas_call(kernel, x, in_specs=specs, out_specs=_IN_HBM, scratch_shapes=scratch)
  return call, [_array(count, dtype=jnp.int32), x]


def stores(count: int) -> _Call:
  """Fills scratch a row at a time in each grid step, and then reads it so."""

  def kernel(x: Any, out: Any, scratch: Any) -> None:
    for i in range(count):
      scratch[i, :] = x[i, :] * 2
    for i in range(count):
      out[i, :] = scratch[count - 1 - i, :]

  x, rows = _array(2 * count, 128), pl.BlockSpec((count, 128), lambda i: (i, 0))
  scratch = [pltpu.VMEM((count, 128), jnp.float32)]
  call = pl.pallas_call(
    kernel, x, grid=(2,), in_specs=[rows], out_specs=rows, scratch_shapes=scratch
  )
  return call, [x]


def branches(count: int) -> _Call:
  """Adds the rows that a table selects."""

  def kernel(table: Any, x: Any, out: Any) -> None:
    out[...] = jnp.zeros_like(out)
    for i in range(count):

      @pl.when(table[i] > 0)
      def _() -> None:
        out[...] += x[table[i]]

  call = pl.pallas_call(kernel, _array(8, 128), in_specs=[_IN_SMEM, pl.BlockSpec()])
  return call, [_array(count, dtype=jnp.int32), _array(16, 8, 128)]


def scan(count: int) -> _Call:
  """A recurrence whose state is a value, as in a state-space model."""

  def kernel(x: Any, out: Any) -> None:
    state = jnp.zeros((8, 128))
    for i in range(count):
      out[i] = state = state * jnp.exp(-x[i]) + x[i]

  x = _array(count, 8, 128)
  return pl.pallas_call(kernel, x), [x]


def irregular(count: int) -> _Call:
  """Copies, stores and branches in a random order, of which no loop can be made."""

  def kernel(table: Any, x: Any, out: Any, buffer: Any, done: Any) -> None:
    rng, total = random.Random(0), table[0]
    for _ in range(count):
      page, slot = table[rng.randrange(64)], rng.randrange(4)
      match rng.randrange(4):
        case 0:
          pltpu.async_copy(x.at[page], buffer.at[slot], done).wait()
        case 1:
          buffer[slot] = x[page] * rng.randrange(4)
        case 2:
          total = jnp.maximum(total * 3, page) % 64
        case _:
          pl.when(page > total)(lambda: out.__setitem__(slot, buffer[slot] + out[slot]))

  out = _array(4, 8, 128)
  scratch = [pltpu.VMEM(out.shape, out.dtype), pltpu.SemaphoreType.DMA]
  call = pl.pallas_call(kernel, out, in_specs=[_IN_SMEM, pl.BlockSpec()], scratch_shapes=scratch)
  return call, [_array(64, dtype=jnp.int32), _array(64, 8, 128)]


KERNELS: dict[str, Callable[[int], _Call]] = {
  "copies": copies,
  "paged_copies": functools.partial(copies, looked_up=True),
  "stores": stores,
  "branches": branches,
  "scan": scan,
  "irregular": irregular,
}


def measure(name: str, count: int, sanitize: bool) -> tuple[float, float, float]:
  """The processor's seconds to trace and to compile, and the megabytes that compiling takes."""
  os.environ |= {"SMALTI_CACHE_DIR": "off", "SMALTI_VERIFY": "0"}
  smalti.enable("tpu-v5e", sanitize=sanitize)
  for size in 2, count:  # The first loads the compiler.
    call, args = KERNELS[name](size)
    began = time.process_time()
    traced = jax.jit(call).trace(*args)
    middle, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    traced.lower().compile()
  grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
  return middle - began, time.process_time() - middle, grown / 1e3


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("kernels", nargs="*", default=list(KERNELS))
  parser.add_argument("--count", type=int, default=3000, help="the larger number of repeats")
  arguments = parser.parse_args()
  few, many, rows = arguments.count // 10, arguments.count, []
  with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
    for name in arguments.kernels:
      for sanitize in False, True:
        _, short, _ = pool.apply(measure, (name, few, sanitize))
        tracing, long, megabytes = pool.apply(measure, (name, many, sanitize))
        label = name + ", sanitized" * sanitize
        ratios = map(results.times, (long / short, long / tracing))
        rows.append([label, f"{short:.2f}", f"{long:.2f}", *ratios, f"{megabytes:.0f}"])
  heading = ["Kernel", f"{few:,} times, s", f"{many:,} times, s", "Growth", "Over tracing", "MB"]
  print(results.markdown(heading, rows))


if __name__ == "__main__":
  main()
