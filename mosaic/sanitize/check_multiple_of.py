"""Checks each scalar `multiple_of`. Of an array it speaks only of where contiguous runs start.

    %i = annotate(%x) {multiple_of=(8,)}
gains
    check(eq(rem(%i, 8), 0))
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.sanitize import buffers, probes

_HINT = (
  "A chip trusts the claim, and would access the wrong place or one out of bounds. "
  "Round the value to a multiple, or claim a smaller one."
)


def run(kernel: ir.Kernel) -> None:
  if not probes.checks_of(kernel).thorough:
    return
  indexed: dict[ir.Value, ir.Value] = {}  # From an index to a ref that it is used on.
  for op in reversed(list(kernel.body.walk())):
    if isinstance(op, (ops.View, ops.Block)):
      indexed |= dict.fromkeys(op.starts, op.result)
    elif len(op.results) == 1 and not op.result.is_ref and op.result in indexed:
      indexed |= dict.fromkeys(op.operands, indexed[op.result])

  def after(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    if isinstance(op, ops.Annotate) and not op.result.rank and op.result.dtype.is_integer:
      x, ref = b.index(op.result), indexed.get(op.result)
      named = ref and memory.buffer(ref).name
      role = f", an index of {buffers.name_of(ref)}," if ref and named else ""
      for n in filter(None, op.multiple_of):
        holds = b.apply("eq", b.apply("rem", x, n), 0)
        message = f"false `multiple_of`: {{}}{role} is not a multiple of {n}"
        b.check(holds, message, [x], _HINT)

  probes.instrument(kernel.body, None, after)
