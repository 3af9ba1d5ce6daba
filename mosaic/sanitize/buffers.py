"""The buffer that a ref points into: its name, the ref's place in it, and whose it is."""

from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder

# Memory that only the compiler or the runtime touches.
INTERNAL_SPACES = ("temp", "semaphore", "barrier")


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


def indices_of(ref: ir.Value) -> list[ir.Value]:
  """The scalars that say where in its root `ref` lies, and on which core and device."""
  return [x for op in derivation(ref) for x in op.operands[1:]]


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


def reached_by_peers(kernel: ir.Kernel) -> set[ir.Value]:
  return {root_of(op.result) for op in kernel.body.walk() if op.name == "peer"}


def is_result(root: ir.Value) -> bool:
  """Whether `root` is an array that the caller gets back."""
  attrs = memory.definition(root).attrs
  return attrs.get("role") == "output" or bool(attrs.get("aliased"))
