"""Inline PTX that only shuffles the bits of 32-bit registers."""

import functools
import re
from collections.abc import Sequence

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


_BITWISE = {f"{op}.b32": op for op in ("and", "or", "xor", "not", "shl")}
_BITWISE |= {"shr.u32": "shr_logical", "shr.b32": "shr_logical", "shr.s32": "shr_arith"}
_OTHERS = {"mov.b32": lambda b, x: x, "lop3.b32": _lookup, "prmt.b32": _permute}


def run(b: Builder, text: str, outputs: int, inputs: Sequence[ir.Value]) -> list[ir.Value]:
  """The operands `$0`, `$1` and so on are the outputs, and then the inputs."""
  if any(x.dtype.bits != 32 for x in inputs):
    raise avals.Unsupported("its function has PTX on registers that are not of 32 bits")
  registers = {f"${outputs + i}": b.bitcast(x, dtypes.U32) for i, x in enumerate(inputs)}
  for instruction in instructions(text):
    name, target, *words = [*re.split(r"[\s,]+", instruction), ""]
    try:
      xs = [registers.get(w) or b.const(int(w, 0), dtypes.U32) for w in words if w]
      registers[target] = (
        b.apply(_BITWISE[name], *xs) if name in _BITWISE else _OTHERS[name](b, *xs)
      )
    except (KeyError, TypeError, ValueError):
      raise avals.Unsupported(f"its function has the instruction `{instruction}`") from None
  return [registers.get(f"${i}") or b.const(0, dtypes.U32) for i in range(outputs)]
