"""Rules for the primitives of `jax.experimental.pallas.triton`."""

import re
from typing import Any

from smalti.mosaic import ir
from smalti.pallas.frontend import arguments, avals, refs
from smalti.pallas.frontend.gpu import ptx
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.rules import arith, atomics

# One PTX instruction, from operands to the result.
_INSTRUCTION = re.compile(r"\s*([\w.]+\.b?f\d+)\s+\$0((?:,\s*\$\d)+);\s*")


@rule("atomic_rmw")
def _atomic_rmw(ctx: Context, *leaves: Lowered, args_tree: Any, atomic_type: Any) -> ir.Value:
  ref, applied, x, mask = args_tree.unflatten(leaves)
  b, target, kind = ctx.b, ctx.window(ref, applied), atomic_type.value
  if not ctx.semantics.on_chip:
    return atomics.update(b, target, kind, x, mask)
  if kind in ("min", "max") and target.dtype.is_float:  # JAX compares their bits, as integers.
    kind = f"total_{kind}"
  old = atomics.update(b, target, kind, x, mask)
  reached = arguments.mask(b, mask, old.shape)
  return arith.poison_where(b, b.apply("not", reached), old) if reached else old


@rule("atomic_cas")
def _atomic_cas(ctx: Context, ref: refs.Ref, expected: ir.Value, x: ir.Value) -> ir.Value:
  with atomics.marked(ctx.b):
    old = ref.load(ctx.b)
    ref.store(ctx.b, x, ctx.b.apply("eq", old, expected))
  return old


@rule("max_contiguous", ignores="values")
def _max_contiguous(ctx: Context, x: ir.Value) -> ir.Value:
  return x


@rule("debug_barrier")
def _debug_barrier(ctx: Context) -> list[ir.Value]:
  """One thread does the work of a whole block, so there is nobody to wait for."""
  return []


@rule("elementwise_inline_asm", ignores="constraints result_shape_dtypes")
def _inline_asm(ctx: Context, *xs: ir.Value, asm: str, pack: int) -> list[ir.Value]:
  found = _INSTRUCTION.fullmatch(asm)
  numbers = [int(digit) for digit in re.findall(r"\d", found[2])] if found else []
  if found and pack == 1 and all(1 <= n <= len(xs) for n in numbers):
    result = ptx.on_floats(ctx.b, found[1], [xs[n - 1] for n in numbers])
    if result and [result.type] == list(map(avals.tile_type, ctx.out_avals)):
      return [result]
  raise avals.Unsupported(
    "inline PTX must be one instruction on floats of its result's type, out of "
    + ", ".join(ptx.ON_FLOATS)
  )
