"""Rules for the primitives of `jax.experimental.pallas.triton`."""

import re
from typing import Any

from smalti.mosaic import ir
from smalti.pallas import avals, refs
from smalti.pallas.lowering import Context, Lowered, rule
from smalti.pallas.rules import atomics

# One PTX instruction that applies a function to its operands in order.
_INSTRUCTION = re.compile(r"\s*(\w+)(?:\.(?:approx|ftz|rn|full))*\.b?f\d+\s+\$0((?:,\s*\$\d)+);\s*")
_FUNCTIONS = {
  **{name: name for name in ("tanh", "sin", "cos", "sqrt", "rsqrt", "neg", "abs")},
  **{name: name for name in ("add", "sub", "mul", "div", "fma")},
  "ex2": "exp2",
  "lg2": "log2",
}


@rule("atomic_rmw")
def _atomic_rmw(ctx: Context, *leaves: Lowered, args_tree: Any, atomic_type: Any) -> ir.Value:
  ref, applied, x, mask = args_tree.unflatten(leaves)
  return atomics.update(ctx.b, ctx.window(ref, applied), atomic_type.value, x, mask)


@rule("atomic_cas")
def _atomic_cas(ctx: Context, ref: refs.Ref, expected: ir.Value, x: ir.Value) -> ir.Value:
  with atomics.marked(ctx.b):
    old = ref.load(ctx.b)
    ref.store(ctx.b, x, ctx.b.apply("eq", old, expected))
  return old


@rule("max_contiguous")
def _max_contiguous(ctx: Context, x: ir.Value, **_: Any) -> ir.Value:
  return x


@rule("debug_barrier")
def _debug_barrier(ctx: Context) -> list[ir.Value]:
  """One thread does the work of a whole block, so there is nobody to wait for."""
  return []


@rule("elementwise_inline_asm")
def _inline_asm(ctx: Context, *xs: ir.Value, asm: str, pack: int, **_: Any) -> list[ir.Value]:
  """Computed accurately even where the instruction approximates."""
  match = _INSTRUCTION.fullmatch(asm)
  if not match or pack != 1 or match[1] not in (*_FUNCTIONS, "rcp"):
    names = ", ".join([*_FUNCTIONS, "rcp"])
    raise avals.Unsupported(f"inline PTX must be one floating-point instruction out of {names}")
  operands = [xs[int(number) - 1] for number in re.findall(r"\d", match[2])]
  if match[1] == "rcp":
    return [ctx.b.apply("div", 1, *operands)]
  return [ctx.b.apply(_FUNCTIONS[match[1]], *operands)]
