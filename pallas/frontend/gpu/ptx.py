"""Inline PTX that computes: functions of floats, and bitwise work on 32-bit registers."""

import functools
import re
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, elementwise
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals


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


# By the instruction's name, less its type and its modifiers.
ON_FLOATS = {
  **{name: name for name in ("add", "sub", "mul", "div", "fma", "neg", "abs")},
  **{name: name for name in ("sqrt", "rsqrt", "tanh", "sin", "cos")},
  **{"ex2": "exp2", "lg2": "log2", "rcp": "div", "min.NaN": "min", "max.NaN": "max"},
}
_ON_WORDS = {
  **{f"{op}.b32": op for op in ("and", "or", "xor", "not", "shl")},
  **{"shr.u32": "shr_logical", "shr.b32": "shr_logical", "shr.s32": "shr_arith"},
}


def on_floats(b: Builder, name: str, xs: Sequence[ir.Value]) -> ir.Value | None:
  """What the instruction `name` makes of `xs`, or None if it is no such function of them.

  An approximation is computed in full, and denormals are flushed anyway.
  """
  function = re.sub(r"\.(approx|full|rn|ftz|b?f(16|32|64))\b", "", name)
  if function not in ON_FLOATS or not xs or not xs[0].dtype.is_float:
    return None
  op, dtype = ON_FLOATS[function], xs[0].dtype
  xs = [b.const(1, dtype), *xs] if function == "rcp" else xs
  return None if elementwise.check(op, [x.dtype for x in xs], dtype) else b.apply(op, *xs)


def _execute(b: Builder, name: str, operands: Sequence[ir.Value]) -> ir.Value | None:
  if name.endswith(".f32"):
    return on_floats(b, name, [b.bitcast(x, dtypes.F32) for x in operands])
  xs = [b.bitcast(x, dtypes.U32) for x in operands]
  match name, len(xs):
    case "mov.b32", 1:
      return xs[0]
    case "prmt.b32", 3:
      return _permute(b, *xs)
    case "lop3.b32", 4:
      return _lookup(b, *xs)
  op = _ON_WORDS.get(name)
  return b.apply(op, *xs) if op and len(xs) == elementwise.OPS[op].arity else None


def _literal(b: Builder, word: str) -> ir.Value | None:
  """An integer, or a float by its bits."""
  try:
    return b.const(int(re.sub("^0[fF]", "0x", word), 0), dtypes.U32)
  except ValueError:
    return None


def run(b: Builder, text: str, outputs: int, inputs: Sequence[ir.Value]) -> list[ir.Value]:
  """The operands `$0`, `$1` and so on are the outputs, and then the inputs."""
  if any(x.dtype.bits != 32 for x in inputs):
    raise avals.Unsupported("its function has PTX on registers that are not of 32 bits")
  registers = {f"${outputs + i}": x for i, x in enumerate(inputs)}
  for instruction in instructions(text):
    name, *words = re.split(r"[\s,]+", instruction)
    xs = [registers.get(word) or _literal(b, word) for word in words[1:]]
    result = _execute(b, name, list(filter(None, xs))) if xs and all(xs) else None
    if result is None:
      raise avals.Unsupported(f"its function has the instruction `{instruction}`")
    registers[words[0]] = result
  return [registers.get(f"${i}") or b.const(0, dtypes.U32) for i in range(outputs)]
