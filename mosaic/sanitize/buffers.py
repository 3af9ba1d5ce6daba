"""The buffer that a ref points into: its name, the ref's place in it, and whose it is."""

import dataclasses

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder

# Memory that only the compiler or the runtime touches.
INTERNAL_SPACES = (ir.Space.TEMP, ir.Space.SEMAPHORE, ir.Space.BARRIER)


def root_of(ref: ir.Value) -> ir.Value:
  (root,) = memory.roots(ref)
  return root


def name_of(ref: ir.Value) -> str:
  """For a message."""
  return f"`{ops.escape(memory.buffer(ref).name)}`"


def derivation(ref: ir.Value) -> list[ops.Derived]:
  """The operations that make `ref` from its root, in order."""
  chain: list[ops.Derived] = []
  root = root_of(ref)
  while ref is not root and (op := ref.made_by(ops.Derived)):
    chain.append(op)
    ref = op.source
  return chain[::-1]


def indices_of(ref: ir.Value) -> list[ir.Value]:
  """The scalars that say where in its root `ref` lies, and on which core and device."""
  return [x for op in derivation(ref) for x in op.position]


def extent(ref: ir.Value) -> IndexMap:
  """Where `ref` lies in its root, or all of the root if no window says."""
  while peer := ref.made_by(ops.Peer):
    ref = peer.source
  (base, where), root = memory.locate(ref), root_of(ref)
  return where if base is root else IndexMap.identity(root.shape)


def is_remote(ref: ir.Value) -> bool:
  return any(isinstance(op, ops.Peer) for op in derivation(ref))


def on_same_peer(b: Builder, ref: ir.Value, buffer: ir.Value) -> ir.Value:
  """`buffer` on the core and device where `ref` is."""
  for op in derivation(ref):
    if isinstance(op, ops.Peer):
      buffer = b.value(dataclasses.replace(op, source=buffer), buffer.type)
  return buffer


def is_result(root: ir.Value) -> bool:
  """Whether `root` is an array that the caller gets back."""
  op = root.made_by(ops.Operand)
  return op is not None and (op.role == "output" or op.aliased)


def is_output(root: ir.Value) -> bool:
  """Whether `root` is a result that no input aliases."""
  return isinstance(root.op, ops.Operand) and root.op.role == "output"
