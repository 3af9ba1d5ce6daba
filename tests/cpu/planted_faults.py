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
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder, splat_source
from smalti.mosaic.passes import simplify
from smalti.mosaic.sanitize import buffers
from smalti.pallas.integration import compiler

Program = tuple[Callable[..., Any], Sequence[Any]]
_WORDS = "out of bounds", "race", "uninitialized", "never written", "semaphore", "twice"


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
  name = memory.buffer(op.cell).name if isinstance(op, ops.SemaphoreWait) else None
  return None if name == "bar.sync" else name  # Entering a scope waits on that unasked.


def _initialization(op: ir.Op) -> Hashable:
  if not isinstance(op, ops.Store):
    return None
  source, buffer = splat_source(op.value), memory.buffer(op.ref)
  internal = buffer.space in (ir.Space.REGS, *buffers.INTERNAL_SPACES)
  return buffer.name if source and source.made_by(ops.Constant) and not internal else None


def _moving_dimension(window: ops.Window | None) -> int | None:
  starts = window.starts if window else []
  return next((d for d, start in enumerate(starts) if Linear.of(start).terms), None)


def _accessed(op: ir.Op) -> ir.Value | None:
  if isinstance(op, ops.Copy):
    return op.dst
  return op.ref if isinstance(op, (ops.Load, ops.Store)) else None


def _moving_access(op: ir.Op) -> Hashable:
  """An output block, or a load, store or copy's destination, whose place is computed."""
  if isinstance(op, ops.Block):
    return op.name if op.output and _moving_dimension(op) is not None else None
  if (ref := _accessed(op)) is None or memory.is_temporary(ref):
    return None
  moves = _moving_dimension(ref.made_by(ops.View)) is not None
  return f"{op.mnemonic} {memory.buffer(ref).name}" if moves else None


def _shift(b: Builder, op: ir.Op) -> None:
  """By one window, as `i + 1` for `i` does."""
  window = ref.op if (ref := _accessed(op)) else op
  assert isinstance(window, ops.Window)
  dim, starts = _moving_dimension(window) or 0, list(window.starts)
  extents = [n for n, (d, _) in zip(window.result.shape, window.axes) if d == dim]
  starts[dim] = b.add(starts[dim], max(extents, default=1))
  if ref is None:
    window.starts = starts
  else:
    op.replace_operands({ref: b.value(dataclasses.replace(window, starts=starts), ref.type)})


def _ordered_axes(op: ir.Op) -> Hashable:
  claims = zip(op.declared, op.sizes) if isinstance(op, ops.Grid) else ()
  return "axes" if any(claim == "arbitrary" and n.known != 1 for claim, n in claims) else None


def _claim_parallel(b: Builder, op: ir.Op) -> None:
  assert isinstance(op, ops.Grid)
  op.declared = ("parallel",) * len(op.sizes)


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


def _places(fault: Fault, kernel: ir.Kernel) -> dict[ir.Op, str]:
  """Leaves out what no author wrote: unused loads, and the stores by which a copy pads its edge."""
  operands = [op for op in kernel.body.ops if isinstance(op, ops.Operand)]
  simplify.run(kernel)
  kernel.body.ops = [*operands, *(op for op in kernel.body.ops if op not in operands)]
  copies = (op for op in kernel.body.walk() if isinstance(op, ops.Async) and not op.queue)
  padding = {op for copy in copies for op in copy.walk() if isinstance(op, ops.Store)}
  return {
    op: f"{os.path.basename(op.loc.file)}:{op.loc.line} {place}"
    for op in kernel.body.walk()
    if op not in padding and (place := fault.place(op))
  }


def _plant(fault: Fault, place: str, kernel: ir.Kernel) -> None:
  places = _places(fault, kernel)
  rewrite.rewrite(
    kernel.body, lambda b, op: fault.plant(b, op) if places.get(op) == place else None
  )


def trials(name: str, faults: Sequence[str] = tuple(FAULTS)) -> Iterator[Trial]:
  """Raises if the kernel is reported as it stands."""
  chip, build = KERNELS[name]
  places: dict[tuple[str, str], None] = {}

  def survey(kernel: ir.Kernel) -> None:
    for kind in faults:
      places.update(((kind, label), None) for label in _places(FAULTS[kind], kernel).values())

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
