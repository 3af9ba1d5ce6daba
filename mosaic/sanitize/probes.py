"""What the sanitizer's passes share: a walk, and calls of `runtime/sanitizer/probes.h`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.sanitize import buffers, checks

Enclosing = tuple[ir.Op, ...]  # Outermost first.
Hook = Callable[[Builder, ir.Op, Enclosing], None]

_ON_RACE = {None: 0, "raise": 1, "warn": 2}  # `OnRace` of probes.h.


def start(kernel: ir.Kernel) -> None:
  """Numbers the buffers, and starts the sanitizer ahead of all that the kernel does."""
  roots = [op for op in kernel.body.walk() if op.name in ("operand", "alloc", "block")]
  for number, op in enumerate(roots):
    op.attrs["number"] = number
  operands = [op for op in kernel.body.ops if op.name == "operand"]
  b = Builder(ir.Region(ops=list(operands)), kernel.loc)
  origins = b.table(np.zeros(1, np.uint8), dtypes.U8)
  # Naming the outputs keeps one that the kernel never touches from being dropped.
  outputs = [op.result for op in operands if op["role"] == "output"]
  on_race = _ON_RACE[checks.of(kernel).races]
  probe(b, "start", [origins, on_race, *outputs])
  kernel.body.ops = b.region.ops + [op for op in kernel.body.ops if op.name != "operand"]


def instrument(
  region: ir.Region, before: Hook | None, after: Hook | None, enclosing: Enclosing = ()
) -> None:
  """Lets the hooks add operations around each one. They run before and after those nested in it."""
  old, region.ops = region.ops, []
  b = Builder(region)
  for op in old:
    b.loc = op.loc
    if before:
      before(b, op, enclosing)
    for inner in op.regions:
      instrument(inner, before, after, (*enclosing, op))
    region.ops.append(op)
    if after:
      after(b, op, enclosing)


def probe(
  b: Builder,
  name: str,
  arguments: Sequence[Index] = (),
  message: str = "",
  values: Sequence[Index] = (),
  types: Sequence[ir.Type] = (),
  /,
  **attrs: Any,
) -> ir.Op:
  """A ref among the arguments stands for its address."""
  operands = [x if isinstance(x, ir.Value) and x.is_ref else b.index(x) for x in arguments]
  if message:
    attrs["message"] = message
  operands += map(b.index, values)
  return b.op("probe", operands, types, function=f"smalti_probe_{name}", **attrs)


def listed(items: Sequence[Index]) -> list[Index]:
  return [len(items), *items]


def identity(b: Builder, ref: ir.Value, buffer: ir.Value | None = None) -> list[Index]:
  """What the runtime knows a buffer by: that of `ref`, or another on the same core and device."""
  buffer = buffer or buffers.root_of(ref)
  return [buffers.beside(b, ref, buffer), buffers.attribute(buffer, "number")]


def box(b: Builder, where: IndexMap) -> list[Index]:
  """The first and the last indices that `where` reaches."""
  ends = ([s + where.reach(d)[end] for d, s in enumerate(where.starts)] for end in (0, 1))
  return listed([index.emit(b) for corner in ends for index in corner])


def by_whom(enclosing: Enclosing) -> tuple[str, list[ir.Value]]:
  """Names the running member of each fork: a part of a message, and its values."""
  forks = [op for op in reversed(enclosing) if op.name == "fork"]
  names = " of ".join(f"{op.attrs.get('member', 'core')} {{}}" for op in forks)
  return f" by {names}" if forks else "", [op.regions[0].args[0] for op in forks]
