"""Whether memory stays bounded while a process compiles and drops kernels, beside plain `jit`."""

import argparse
import gc
import multiprocessing
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

import smalti
from smalti.cli.bench import results
from smalti.jaxlib_ext import jit

WARM_UP = 100  # Imports and first uses are not growth.
SAMPLES = 4


def kernel(constant: int) -> Callable[..., Any]:
  def add(x_ref: Any, o_ref: Any) -> None:
    o_ref[...] = x_ref[...] + constant

  return pl.pallas_call(add, jax.ShapeDtypeStruct((8, 128), np.float32))


def plain(constant: int) -> Callable[..., Any]:
  return jax.jit(lambda x: x + constant)


def resident_mib() -> float:
  gc.collect()
  pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
  return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def growth(make: Callable[[int], Callable[..., Any]], count: int) -> list[str]:
  """Runs `count` distinct functions once each. Gives the growth on the way, and the code left."""
  os.environ["SMALTI_CACHE_DIR"] = "off"
  smalti.enable()
  x, sizes, done = np.zeros((8, 128), np.float32), [], 0
  for sample in range(SAMPLES + 1):
    while done < WARM_UP + count * sample // SAMPLES:
      done += 1
      np.testing.assert_array_equal(make(done)(x), done)
    sizes.append(resident_mib())
  return [*(f"{size - sizes[0]:.1f}" for size in sizes[1:]), str(jit.loaded_count())]


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--count", type=int, default=2000, help="how many functions to compile")
  count = parser.parse_args().count
  subjects = {"`pallas_call`": kernel, "`jax.jit`": plain}
  with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
    rows = [[name, *pool.apply(growth, (make, count))] for name, make in subjects.items()]
  marks = [f"{count * (sample + 1) // SAMPLES:,}" for sample in range(SAMPLES)]
  print(results.markdown(["MiB more after", *marks, "Kernels still loaded"], rows))


if __name__ == "__main__":
  main()
