"""Calls to the C math library, for f64 and for rare slow paths."""

from smalti.mosaic.cpu.llvm import builder
from smalti.mosaic.cpu.llvm.expression import Expr


def call(name: str, *operands: Expr) -> Expr:
  """Applies the function that C names `name` for doubles, in a loop over the lanes."""
  fn, type = operands[0].fn, operands[0].val.type
  scalar = builder.Type(type.scalar)
  if type.scalar == "float":
    name += "f"
  if not type.lanes:
    return Expr(fn, fn.call(name, scalar, *(x.val for x in operands)))
  buffers = [fn.variable(x.val) for x in operands]
  with fn.loop(0, type.lanes) as lane:
    slots = [fn.offset(buffer.address, lane, operands[0].width // 8) for buffer in buffers]
    fn.store(fn.call(name, scalar, *(fn.load(scalar, slot) for slot in slots)), slots[0])
  return Expr(fn, buffers[0].get())


def patch(fast: Expr, needed: Expr, name: str, *operands: Expr) -> Expr:
  """`fast`, with the library's result in the `needed` lanes; no call is made if there are none."""
  fn, type = fast.fn, needed.val.type
  result, any_needed = fn.variable(fast.val), needed.val
  if type.lanes:
    any_needed = fn.call(f"llvm.vector.reduce.or.{type.suffix}", builder.I1, needed.val)
  with fn.when(any_needed, rare=True):
    result.set(fn.select(needed.val, call(name, *operands).val, fast.val))
  return Expr(fn, result.get())
