"""Integer and boolean ops. Where LLVM would trap or give poison, they give what XLA does."""

import operator
from collections.abc import Callable

from smalti.mosaic.cpu.llvm import builder
from smalti.mosaic.cpu.llvm.conversions import wrap
from smalti.mosaic.cpu.llvm.expression import Expr, where
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.dtypes import DType


def _sign_letter(dtype: DType) -> str:
  return "s" if dtype.kind == "int" else "u"


def _unsigned(dtype: DType, x: Expr) -> Expr:
  return wrap(x, dtypes.unsigned(dtype.bits))


def _quotient(dtype: DType, a: Expr, b: Expr) -> Expr:
  """`a / b` for a divisor that neither traps nor overflows."""
  letter = _sign_letter(dtype)
  if b.is_constant or not a.val.type.lanes or dtype.bits == 64:
    return a.binary(f"{letter}div", b)
  # There is no vector integer division, but a float twice as wide truncates to the same quotient.
  wide = "double" if dtype.bits == 32 else "float"
  ratio = a.cast(f"{letter}itofp", wide) / b.cast(f"{letter}itofp", wide)
  return ratio.cast("fptoui" if dtype is dtypes.U32 else "fptosi", "i32").resize(a.width)


def _safe_divisor(dtype: DType, a: Expr, b: Expr) -> Expr:
  """`b`, or 1 where it is zero or where the quotient would overflow."""
  unsafe = b.equals(0)
  if dtype.kind == "int":
    unsafe |= a.equals(dtype.limits[0]) & b.equals(-1)
  return where(unsafe, 1, b)


def _div(dtype: DType, a: Expr, b: Expr) -> Expr:
  return where(b.equals(0), -1, _quotient(dtype, a, _safe_divisor(dtype, a, b)))


def _rem(dtype: DType, a: Expr, b: Expr) -> Expr:
  divisor = _safe_divisor(dtype, a, b)
  return where(b.equals(0), a, a - _quotient(dtype, a, divisor) * divisor)


def _mulhi(dtype: DType, a: Expr, b: Expr) -> Expr:
  wide_a, wide_b = (x.resize(2 * x.width, signed=dtype.kind == "int") for x in (a, b))
  return (wide_a * wide_b >> dtype.bits).resize(a.width)


def _shift(opcode: str, dtype: DType, a: Expr, count: Expr) -> Expr:
  # The poison of an oversized shift is never selected.
  return where(count.compare("ult", dtype.bits), _unsigned(dtype, a).binary(opcode, count), 0)


def _shr_arith(dtype: DType, a: Expr, count: Expr) -> Expr:
  signed = wrap(a, dtypes.ALL[f"int{dtype.bits}"])
  return signed.binary("ashr", count.intrinsic("umin", dtype.bits - 1))


def _clz(dtype: DType, a: Expr) -> Expr:
  zero_is_poison = Expr(a.fn, builder.const(builder.I1, 0))
  return _unsigned(dtype, a).intrinsic("ctlz", zero_is_poison) - (a.width - dtype.bits)


def _sign(dtype: DType, a: Expr) -> Expr:
  if dtype.kind == "int":
    return a.intrinsic("smin", 1).intrinsic("smax", -1)
  return a.intrinsic("umin", 1)


_PLAIN: dict[str, Callable[..., Expr]] = {
  "sub": operator.sub,
  "mul": operator.mul,
  "neg": operator.neg,
  "and": operator.and_,
  "or": operator.or_,
  "xor": operator.xor,
  "not": operator.invert,
}
_TYPED: dict[str, Callable[..., Expr]] = {
  "add": lambda dtype, a, b: a | b if dtype is dtypes.BOOL else a + b,
  "mulhi": _mulhi,
  "div": _div,
  "rem": _rem,
  "abs": lambda dtype, a: abs(a) if dtype.kind == "int" else a,
  "sign": _sign,
  "min": lambda dtype, a, b: a.intrinsic(f"{_sign_letter(dtype)}min", b),
  "max": lambda dtype, a, b: a.intrinsic(f"{_sign_letter(dtype)}max", b),
  "shl": lambda dtype, a, b: _shift("shl", dtype, a, b),
  "shr_logical": lambda dtype, a, b: _shift("lshr", dtype, a, b),
  "shr_arith": _shr_arith,
  "popcount": lambda dtype, a: _unsigned(dtype, a).intrinsic("ctpop"),
  "clz": _clz,
}


def apply(name: str, dtype: DType, *operands: Expr) -> Expr:
  if name in ("eq", "ne"):
    return operands[0].compare(name, operands[1])
  if name in ("lt", "le", "gt", "ge"):
    return operands[0].compare(_sign_letter(dtype) + name, operands[1])
  return wrap(_PLAIN[name](*operands) if name in _PLAIN else _TYPED[name](dtype, *operands), dtype)
