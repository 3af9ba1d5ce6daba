"""Memory that other cores and devices reach."""

import dataclasses

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder


def reached(kernel: ir.Kernel) -> set[ir.Value]:
  """The roots that a peer may touch, at any time."""
  found = (op for op in kernel.body.walk() if isinstance(op, ops.Peer))
  return {root for op in found for root in memory.roots(op.result)}


def beside(b: Builder, ref: ir.Value, buffer: ir.Value) -> ir.Value:
  """`buffer` on the core and device where `ref` is."""
  op = ref.op
  if isinstance(op, ops.Buffer) or not isinstance(op, ops.Derived):
    return buffer
  buffer = beside(b, op.source, buffer)
  if isinstance(op, ops.Peer):
    return b.value(dataclasses.replace(op, source=buffer), buffer.type)
  return buffer
