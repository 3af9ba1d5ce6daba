"""Performs each asynchronous copy where it is issued, and then signals its semaphores."""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op.name != "async":
      return [] if op.name == "drain" else None
    amount, *cells = op.operands
    for copy in (inner for inner in op.walk() if inner.name == "copy"):
      copy.attrs["asynchronous"] = True
    b.region.ops += op.regions[0].ops
    for event, cell in zip(op["events"], cells):
      if event != "queue":
        b.op("call", [cell, amount], function="smalti_signal")
    return []

  rewrite.rewrite(kernel.body, visit)
