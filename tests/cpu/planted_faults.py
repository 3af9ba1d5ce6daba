"""Plants faults in the kernels that JAX ships, one at a time, and counts those that are reported.

A fault changes the tile IR that comes from one source line, as editing that line would. Every place
that fits a kind of fault gets one, whether or not the change can do harm.
"""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import smalti
from smalti.cli.bench import catalog, results
from smalti.cli.bench.workload import gaussian
from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import rewrite
from smalti.mosaic.ir.builder import Builder, splat_source
from smalti.mosaic.passes import simplify
from smalti.mosaic.sanitize import buffers
from smalti.pallas.integration import compiler

Program = tuple[Callable[..., Any], Sequence[Any]]
_WORDS = "out of bounds", "race", "uninitialized", "never written", "semaphore"


def _benchmarked(name: str) -> Program:
  job = catalog.WORKLOADS[name].build(1)
  return job.kernel, job.args


def _ragged_paged_attention() -> Program:
  from jax.experimental.pallas.ops.tpu import ragged_paged_attention as shipped

  table = np.random.default_rng(0).permutation(24).reshape(3, 8)
  metadata = [np.asarray(x, np.int32) for x in ([100, 40, 57], table, [0, 1, 41, 64], [3])]
  blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 32}
  arrays = gaussian((64, 8, 128), (24, 16, 4, 128), dtype=jnp.bfloat16)
  return functools.partial(shipped.ragged_paged_attention, **blocks), [*arrays, *metadata]


def _ring_all_gather() -> Program:
  from jax.experimental.pallas.ops.tpu import all_gather

  mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
  return functools.partial(all_gather.all_gather, mesh=mesh, axis_name="x"), gaussian((64, 128))


def _blackwell_matmul() -> Program:
  from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as shipped

  config = shipped.TuningConfig(128, 128, 64, 2, False)
  arrays = gaussian((256, 256), (256, 256), dtype=jnp.bfloat16)
  return functools.partial(shipped.matmul_kernel, config=config), arrays


_FROM_THE_BENCHMARK = (
  *("matmul", "flash_attention_causal", "splash_attention", "grouped_matmul", "paged_attention"),
  *("hopper_matmul", "hopper_attention"),
)
# By name: a chip, and what builds the program under it.
KERNELS: dict[str, tuple[str, Callable[[], Program]]] = {
  **{
    n: (catalog.WORKLOADS[n].chip, functools.partial(_benchmarked, n)) for n in _FROM_THE_BENCHMARK
  },
  "ragged_paged_attention": ("tpu-v5e", _ragged_paged_attention),
  "ring_all_gather": ("tpu-v5e", _ring_all_gather),
  "blackwell_matmul": ("b200", _blackwell_matmul),
}


@dataclasses.dataclass(frozen=True)
class Fault:
  # What tells this place from others on its line, or None if the fault does not fit the operation.
  place: Callable[[ir.Op], Hashable]
  plant: rewrite.Visitor


def _wait(op: ir.Op) -> Hashable:
  is_wait = op.attrs.get("function") == "smalti_wait"
  name = buffers.attribute(op.operands[0], "name") if is_wait else None
  return None if name == "bar.sync" else name  # Entering a scope waits on that unasked.


def _initialization(op: ir.Op) -> Hashable:
  source = splat_source(op.operands[1]) if op.name == "store" else None
  if source is None or not source.made_by("constant"):
    return None
  internal = buffers.attribute(op.operands[0], "space") in ("regs", *buffers.INTERNAL_SPACES)
  return None if internal else buffers.attribute(op.operands[0], "name")


def _moving_dimension(view: ir.Op | None) -> int | None:
  starts = view.operands[1:] if view else []
  return next((d for d, start in enumerate(starts) if Linear.of(start).terms), None)


def _moving_access(op: ir.Op) -> Hashable:
  """An output block, or a load, store or copy's destination, whose place is computed."""
  if op.name == "block":
    return op["name"] if op["output"] and _moving_dimension(op) is not None else None
  if op.name not in ("load", "store", "copy") or memory.is_temporary(op.operands[0]):
    return None
  moves = _moving_dimension(op.operands[0].made_by("view")) is not None
  return f"{op.name} {buffers.attribute(op.operands[0], 'name')}" if moves else None


def _shift(b: Builder, op: ir.Op) -> None:
  """By one window, as `i + 1` for `i` does."""
  view = op if op.name == "block" else memory.definition(op.operands[0])
  dim, operands = _moving_dimension(view) or 0, list(view.operands)
  extents = [n for n, (d, _) in zip(view.result.shape, view["axes"]) if d == dim]
  operands[1 + dim] = b.add(operands[1 + dim], max(extents, default=1))
  if view is op:
    op.operands = operands
  else:
    op.operands[0] = b.value("view", operands, view.result.type, **view.attrs)


def _ordered_axes(op: ir.Op) -> Hashable:
  claims = zip(op.attrs.get("declared", ()), op.operands)
  return "axes" if any(claim == "arbitrary" and n.known != 1 for claim, n in claims) else None


def _claim_parallel(b: Builder, op: ir.Op) -> None:
  op.attrs["declared"] = ("parallel",) * len(op.operands)


FAULTS = {
  "drop a wait": Fault(_wait, lambda b, op: []),
  "skip an initialization": Fault(_initialization, lambda b, op: []),
  "shift an index": Fault(_moving_access, _shift),
  "mark all axes parallel": Fault(_ordered_axes, _claim_parallel),
}


@dataclasses.dataclass(frozen=True)
class Trial:
  fault: str
  place: str
  error: str | None
  changes_results: bool = False

  @property
  def outcome(self) -> str:
    """A deadlock is counted apart, since a plain run reports it too."""
    if self.error is None:
      return "Wrong results" if self.changes_results else "Same results"
    is_found = "deadlock" not in self.error and any(word in self.error for word in _WORDS)
    return "Reported" if is_found else "Deadlock"


def _run(program: Program, edit: Callable[[ir.Kernel], None]) -> Any:
  function, args = program

  def load(kernel: ir.Kernel, original: Callable[..., Any] = compiler.load) -> Any:
    edit(kernel)
    return original(kernel)

  with mock.patch.object(compiler, "load", load):
    return jax.block_until_ready(jax.jit(lambda *xs: function(*xs))(*args))


def _label(fault: Fault, op: ir.Op) -> str | None:
  place = None if op.attrs.get("part_of_a_copy") else fault.place(op)
  return f"{os.path.basename(op.loc.file)}:{op.loc.line} {place}" if place else None


def _plant(fault: Fault, place: str, kernel: ir.Kernel) -> None:
  _prepare(kernel)
  rewrite.rewrite(
    kernel.body, lambda b, op: fault.plant(b, op) if _label(fault, op) == place else None
  )


def _prepare(kernel: ir.Kernel) -> None:
  """Sets aside what no author wrote: unused loads, and the stores by which a copy pads its edge."""
  for flight in kernel.body.walk():
    if flight.name == "async" and "queue" not in flight["events"]:
      for store in (op for op in flight.walk() if op.name == "store"):
        store.attrs["part_of_a_copy"] = True
  operands = [op for op in kernel.body.ops if op.name == "operand"]
  simplify.run(kernel)
  kernel.body.ops = operands + [op for op in kernel.body.ops if op.name != "operand"]


def trials(name: str, faults: Sequence[str] = tuple(FAULTS)) -> Iterator[Trial]:
  """Raises if the kernel is reported as it stands."""
  chip, build = KERNELS[name]
  places: dict[tuple[str, str], None] = {}

  def survey(kernel: ir.Kernel) -> None:
    _prepare(kernel)
    labels = ((kind, _label(FAULTS[kind], op)) for kind in faults for op in kernel.body.walk())
    places.update(((kind, label), None) for kind, label in labels if label)

  with smalti.enabled(chip, sanitize=True):
    program = build()
    want = _run(program, survey)
    for kind, place in places:
      try:
        got = _run(program, functools.partial(_plant, FAULTS[kind], place))
      except jax.errors.JaxRuntimeError as error:
        yield Trial(kind, place, str(error))
      else:
        yield Trial(kind, place, None, not jax.tree.all(jax.tree.map(np.array_equal, got, want)))


def main(argv: Sequence[str]) -> None:
  jax.config.update("jax_num_cpu_devices", 4)
  counts: dict[str, collections.Counter[str]] = {kind: collections.Counter() for kind in FAULTS}
  headings = "Planted", "Reported", "Deadlock", "Same results", "Wrong results"
  for name in argv[1:] or KERNELS:
    for trial in trials(name):
      counts[trial.fault].update(["Planted", trial.outcome])
      detail = f"\n  {trial.error}" if trial.error and flags.FLAGS.reports else ""
      print(f"{name}: {trial.fault} at {trial.place}: {trial.outcome.lower()}{detail}", flush=True)
  counts["all"] = sum(counts.values(), collections.Counter())
  rows = [[kind, *(str(count[h]) for h in headings)] for kind, count in counts.items()]
  print("\n" + results.markdown(["Fault", *headings], rows))


if __name__ == "__main__":
  flags.DEFINE_bool("reports", False, "Print each report.")
  app.run(main)
