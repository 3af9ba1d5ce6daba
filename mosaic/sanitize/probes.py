"""What the sanitizer's passes share: a walk, and calls of `runtime/sanitizer/probes.h`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti.mosaic import dtypes, ir, memory, ops
from smalti.mosaic.affine import IndexMap
from smalti.mosaic.builder import Builder, Index
from smalti.mosaic.sanitize import checks

Enclosing = tuple[ir.Op, ...]  # Outermost first.
Hook = Callable[[Builder, ir.Op, Enclosing], None]

# Memory that only the compiler or the runtime touches.
INTERNAL_SPACES = ("temp", "semaphore", "barrier")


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
  on_race = [None, "raise", "warn"].index(checks.of(kernel).races)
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
  attrs |= {"message": message} if message else {}
  operands += map(b.index, values)
  return b.op("probe", operands, types, function=f"smalti_probe_{name}", **attrs)


def listed(items: Sequence[Index]) -> list[Index]:
  return [len(items), *items]


def root_of(ref: ir.Value) -> ir.Value:
  (root,) = memory.roots(ref)
  return root


def attribute(ref: ir.Value, name: str) -> Any:
  """An attribute of the buffer that `ref` points into, or None."""
  return memory.definition(root_of(ref)).attrs.get(name)


def name_of(ref: ir.Value) -> str:
  """For a message."""
  return f"`{ops.escape(attribute(ref, 'name'))}`"


def derivation(ref: ir.Value) -> list[ir.Op]:
  """The operations that make `ref` from its root, in order."""
  chain, root = [], root_of(ref)
  while ref is not root:
    chain.append(memory.definition(ref))
    ref = chain[-1].operands[0]
  return chain[::-1]


def extent(ref: ir.Value) -> IndexMap:
  """Where `ref` lies in its root, or all of the root if no window says."""
  while peer := ref.made_by("peer"):
    ref = peer.operands[0]
  (base, where), root = memory.locate(ref), root_of(ref)
  return where if base is root else IndexMap.identity(root.shape)


def is_remote(ref: ir.Value) -> bool:
  return any(op.name == "peer" for op in derivation(ref))


def beside(b: Builder, ref: ir.Value, buffer: ir.Value) -> ir.Value:
  """`buffer` on the core and device where `ref` is."""
  for op in derivation(ref):
    if op.name == "peer":
      buffer = b.value("peer", [buffer, *op.operands[1:]], buffer.type, **op.attrs)
  return buffer


def identity(b: Builder, ref: ir.Value, buffer: ir.Value | None = None) -> list[Index]:
  """What the runtime knows a buffer by: that of `ref`, or another on the same core and device."""
  buffer = buffer or root_of(ref)
  return [beside(b, ref, buffer), attribute(buffer, "number")]


def reached_by_peers(kernel: ir.Kernel) -> set[ir.Value]:
  return {root_of(op.result) for op in kernel.body.walk() if op.name == "peer"}


def by_whom(enclosing: Enclosing) -> tuple[str, list[ir.Value]]:
  """Names the running member of each fork: a part of a message, and its values."""
  forks = [op for op in reversed(enclosing) if op.name == "fork"]
  names = " of ".join(f"{op.attrs.get('member', 'core')} {{}}" for op in forks)
  return f" by {names}" if forks else "", [op.regions[0].args[0] for op in forks]
