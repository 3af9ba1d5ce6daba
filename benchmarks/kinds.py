"""Kinds of kernel that `smalti bench` lacks, beside plain XLA."""

import argparse
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cli.bench import measure, results, workload
from smalti.cli.bench.workload import Workload, gaussian
from smalti.pallas.compat import releases_test_util as releases

_DEVICES = 4
_IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


def _by_rows(x: jax.Array) -> tuple[jax.sharding.Mesh, jax.Array]:
  mesh = jax.sharding.Mesh(jax.devices()[:_DEVICES], ("x",))
  return mesh, jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))


def ring_all_gather() -> Workload:
  from jax.experimental.pallas.ops.tpu import all_gather

  mesh, x = _by_rows(*gaussian((4096, 1024)))
  kernel = functools.partial(all_gather.all_gather, mesh=mesh, axis_name="x")
  plain = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))
  return Workload(kernel, plain, (x,), 0)


def ring_matmul() -> Workload:
  """Each device multiplies every shard by its own weights, as the shards go round."""
  rows, n = 256, 1024
  (mesh, x), (_, w) = map(_by_rows, gaussian((_DEVICES * rows, n), (_DEVICES * n, n)))

  def body(x_ref: Any, w_ref: Any, o_ref: Any, shards: Any, sent: Any, received: Any) -> None:
    me = jax.lax.axis_index("x")
    shards[0] = x_ref[...]
    for i in range(_DEVICES):
      if i + 1 < _DEVICES:
        there = ((me + 1) % _DEVICES,)
        copy = pltpu.async_remote_copy(shards.at[i], shards.at[i + 1], sent, received.at[i], there)
      o_ref[pl.ds((me - i) % _DEVICES * rows, rows)] = _dot(shards[i], w_ref[...])
      if i + 1 < _DEVICES:
        copy.wait()

  dma = pltpu.SemaphoreType.DMA
  scratch = [pltpu.VMEM((_DEVICES, rows, n), x.dtype), dma, dma((_DEVICES,))]
  out = jax.ShapeDtypeStruct((_DEVICES * rows, n), x.dtype)
  specs: Any = {"mesh": mesh, "in_specs": jax.P("x"), "out_specs": jax.P("x"), "check_vma": False}
  kernel = jax.shard_map(pl.pallas_call(body, out, scratch_shapes=scratch), **specs)
  plain = jax.shard_map(lambda x, w: _dot(jax.lax.all_gather(x, "x", tiled=True), w), **specs)
  return Workload(kernel, plain, (x, w), 1e-4)


def column_sums() -> Workload:
  (x,) = gaussian((16384, 4096))

  def body(x_ref: Any, o_ref: Any) -> None:
    @pl.when(pl.program_id(0) == 0)
    def _() -> None:
      o_ref[...] = jnp.zeros_like(o_ref)

    o_ref[...] += x_ref[...].sum(0, keepdims=True)

  out, rows = jax.ShapeDtypeStruct((1, 4096), x.dtype), pl.BlockSpec((256, 4096), lambda i: (i, 0))
  kernel = pl.pallas_call(body, out, grid=(64,), in_specs=[rows])
  return Workload(kernel, lambda x: x.sum(0, keepdims=True), (x,), 1e-4)


def sum_in_blocks(size: int) -> Workload:
  x, y = gaussian((4096, 4096), (4096, 4096))

  def body(x_ref: Any, y_ref: Any, o_ref: Any) -> None:
    o_ref[...] = x_ref[...] + y_ref[...]

  block, grid = pl.BlockSpec((size, size), lambda i, j: (i, j)), (pl.cdiv(4096, size),) * 2
  kernel = pl.pallas_call(body, x, grid=grid, in_specs=[block] * 2, out_specs=block)
  return Workload(kernel, jnp.add, (x, y), 0)


def _accumulate(k: jax.Array, a_ref: Any, b_ref: Any, o_ref: Any) -> None:
  @pl.when(k == 0)
  def _() -> None:
    o_ref[...] = jnp.zeros_like(o_ref)

  o_ref[...] += _dot(a_ref[...], b_ref[...])


def _matmul_grid(n: int, block: int = 512) -> dict[str, Any]:
  maps = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
  *inputs, output = (pl.BlockSpec((block, block), index_map) for index_map in maps)
  return {"grid": (n // block,) * 3, "in_specs": inputs, "out_specs": output}


def matmul_fp8() -> Workload:
  a, b = gaussian((2048, 2048), (2048, 2048), dtype=jnp.float8_e4m3fn)
  out = jax.ShapeDtypeStruct(a.shape, jnp.float32)
  kernel = pl.pallas_call(
    lambda *refs: _accumulate(pl.program_id(2), *refs), out, **_matmul_grid(2048)
  )
  return Workload(kernel, _dot, (a, b), 1e-4)


def pipelined_matmul(cores: int) -> Workload:
  a, b = gaussian((2048, 2048), (2048, 2048))
  semantics = pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY

  def body(*refs: Any) -> None:
    step = lambda *blocks: _accumulate(pl.program_id(2), *blocks)
    options = {"core_axis_name": "core", "dimension_semantics": semantics, **_matmul_grid(2048)}
    pltpu.emit_pipeline(step, **options)(*refs)

  mesh = releases.tensor_core_mesh("core", num_cores=cores)
  return Workload(pl.kernel(body, jax.typeof(a), mesh=mesh), _dot, (a, b), 1e-4)


KINDS: dict[str, Callable[[], Workload]] = {
  "ring_all_gather": ring_all_gather,
  "ring_matmul": ring_matmul,
  "column_sums": column_sums,
  "sum_256": functools.partial(sum_in_blocks, 256),
  "sum_250": functools.partial(sum_in_blocks, 250),
  "matmul_fp8": matmul_fp8,
  "pipeline_1_core": functools.partial(pipelined_matmul, 1),
  "pipeline_2_cores": functools.partial(pipelined_matmul, 2),
}


def row(name: str, rounds: int) -> list[str]:
  os.environ["SMALTI_VERIFY"] = "0"
  jax.config.update("jax_num_cpu_devices", _DEVICES)
  smalti.enable("tpu-v5p")
  job = KINDS[name]()
  ours, theirs = (measure.jitted(function, *job.args) for function in (job.kernel, job.plain))
  if not workload.error(ours(), theirs()) <= job.tolerance:
    raise AssertionError(f"The result of {name} is wrong.")
  seconds, xla = measure.best_times({results.SMALTI: ours, results.XLA: theirs}, rounds).values()
  return [name, f"{seconds * 1e3:.1f}", results.times(xla / seconds)]


def _in_new_process(name: str, rounds: int) -> list[str]:
  """A plain sum is mostly page faults, so glibc gives XLA's result huge pages like Smalti's."""
  tunables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if name.startswith("sum_") else {}
  with mock.patch.dict(os.environ, tunables):
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
      return process.submit(row, name, rounds).result()


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("kinds", nargs="*", default=list(KINDS))
  parser.add_argument("--rounds", type=int, default=10)
  arguments = parser.parse_args()
  rows = [_in_new_process(name, arguments.rounds) for name in arguments.kinds]
  print(results.markdown(["Kind", "ms", "XLA"], rows))


if __name__ == "__main__":
  main()
