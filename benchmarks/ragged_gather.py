"""tokamax's SparseCore `ragged_gather` on a virtual TPU, against XLA's gather of the same rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from tokamax._src.ops.ragged_gather import api

import smalti
from smalti.cli.bench import measure, results

ROUNDS = 5
SHAPES = (16384, 1024), (8192, 4096)  # As many rows are gathered as the table has.


def compare(rows: int, width: int, dtype: jax.typing.DTypeLike) -> list[str]:
  rng = np.random.default_rng(0)
  x = jnp.asarray(rng.standard_normal((rows, width), np.float32), dtype)
  indices = jnp.asarray(rng.integers(0, rows, rows, np.int32))
  kernel = functools.partial(api.ragged_gather, implementation="mosaic")
  ours = measure.jitted(kernel, x, indices, jnp.array([0]), jnp.array([rows]))
  theirs = measure.jitted(lambda x, indices: x[indices], x, indices)
  if not jnp.array_equal(ours(), theirs()):
    raise SystemExit(f"ragged_gather of {x.dtype}{list(x.shape)} is wrong")
  contenders = {measure.SMALTI: ours, measure.ONE_THREAD: ours, measure.XLA: theirs}
  threads, one, xla = measure.best_times(contenders, ROUNDS).values()
  times = [f"{seconds * 1e3:.1f}" for seconds in (threads, one, xla)]
  return [f"{x.dtype}{list(x.shape)}", *times, f"{xla / threads:.2f}"]


def main() -> None:
  smalti.enable("tpu-7x")
  rows = [compare(*shape, dtype) for dtype in (jnp.float32, jnp.bfloat16) for shape in SHAPES]
  print(results.markdown(["Table", "Smalti, ms", "On one thread", "XLA", "Speed-up"], rows))


if __name__ == "__main__":
  main()
