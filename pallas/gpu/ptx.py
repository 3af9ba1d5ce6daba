"""Inline PTX that computes on 32-bit registers."""

import functools
import re
from collections.abc import Callable, Sequence

from smalti.mosaic import dtypes, ir
from smalti.mosaic.builder import Builder
from smalti.pallas import avals


def instructions(text: str) -> list[str]:
  """Without comments, braces and declarations."""
  statements = map(str.strip, re.sub(r"//.*|[{}]", "", text).split(";"))
  return [s for s in statements if s and not s.startswith(".reg")]


def _lookup(b: Builder, x: ir.Value, y: ir.Value, z: ir.Value, table: ir.Value) -> ir.Value:
  """`lop3`: the three bits at each position index a truth table."""

  def choose(bits: ir.Value, zero: ir.Value, one: ir.Value) -> ir.Value:
    return b.apply("or", b.apply("and", bits, one), b.apply("and", b.apply("not", bits), zero))

  entries = [b.sub(0, b.apply("and", b.apply("shr_logical", table, i), 1)) for i in range(8)]
  for bits in z, y, x:
    entries = [choose(bits, *pair) for pair in zip(entries[::2], entries[1::2])]
  return entries[0]


def _permute(b: Builder, low: ir.Value, high: ir.Value, selectors: ir.Value) -> ir.Value:
  """`prmt`: each nibble picks one of eight bytes, or with its top bit set that byte's sign."""

  def field(x: ir.Value, start: ir.Value | int, bits: int) -> ir.Value:
    return b.apply("and", b.apply("shr_logical", x, start), (1 << bits) - 1)

  def byte(i: int) -> ir.Value:
    in_high, signed = (b.apply("ne", field(selectors, 4 * i + bit, 1), 0) for bit in (2, 3))
    picked = field(b.select(in_high, high, low), b.mul(field(selectors, 4 * i, 2), 8), 8)
    return b.apply("shl", b.select(signed, b.mul(field(picked, 7, 1), 0xFF), picked), 8 * i)

  return functools.reduce(functools.partial(b.apply, "or"), map(byte, range(4)))


_INSTRUCTIONS: dict[str, str | Callable[..., ir.Value]] = {
  **{f"{op}.b32": op for op in ("and", "or", "xor", "not", "shl")},
  **{"shr.u32": "shr_logical", "shr.b32": "shr_logical", "shr.s32": "shr_arith"},
  **{"mov.b32": lambda b, x: x, "lop3.b32": _lookup, "prmt.b32": _permute},
  **{f"{op}.f32": op for op in ("add", "sub", "mul", "div", "fma", "sqrt", "rsqrt", "tanh")},
  **{"min.NaN.f32": "min", "max.NaN.f32": "max"},
  **{"ex2.f32": "exp2", "lg2.f32": "log2", "rcp.f32": lambda b, x: b.apply("div", 1, x)},
}


def _execute(b: Builder, name: str, operands: Sequence[ir.Value]) -> ir.Value:
  """An approximation is computed in full, and denormals are flushed anyway."""
  meaning = _INSTRUCTIONS[re.sub(r"\.(approx|full|rn|ftz)\b", "", name)]
  xs = [b.bitcast(x, dtypes.F32 if name.endswith("f32") else dtypes.U32) for x in operands]
  return b.apply(meaning, *xs) if isinstance(meaning, str) else meaning(b, *xs)


def run(b: Builder, text: str, outputs: int, inputs: Sequence[ir.Value]) -> list[ir.Value]:
  """The operands `$0`, `$1` and so on are the outputs, and then the inputs."""
  if any(x.dtype.bits != 32 for x in inputs):
    raise avals.Unsupported("its function has PTX on registers that are not of 32 bits")
  registers = {f"${outputs + i}": x for i, x in enumerate(inputs)}
  for instruction in instructions(text):
    name, target, *words = [*re.split(r"[\s,]+", instruction), ""]
    try:
      literals = (re.sub("^0[fF]", "0x", word) for word in words if word)  # A float, by its bits.
      xs = [registers.get(word) or b.const(int(word, 0), dtypes.U32) for word in literals]
      registers[target] = _execute(b, name, xs)
    except (KeyError, TypeError, ValueError):
      raise avals.Unsupported(f"its function has the instruction `{instruction}`") from None
  return [registers.get(f"${i}") or b.const(0, dtypes.U32) for i in range(outputs)]
