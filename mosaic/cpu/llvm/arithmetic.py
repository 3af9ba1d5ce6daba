"""Emits one elementwise op of the tile IR, on scalars or on vectors.

No operand makes an op trap or give poison, because the lanes past the end of a row hold garbage.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti.mosaic.cpu.llvm import builder, conversions, integers, libm, transcendentals
from smalti.mosaic.cpu.llvm.builder import Function, Val
from smalti.mosaic.cpu.llvm.expression import Expr, where
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.ir.dtypes import BF16, BOOL, F16, F32, F64, DType

_EXACT: dict[str, Callable[..., Expr]] = {
  "add": operator.add,
  "sub": operator.sub,
  "mul": operator.mul,
  "fma": lambda a, b, c: a.intrinsic("fma", b, c),
  "div": operator.truediv,
  "rem": lambda a, b: libm.call("fmod", a, b),
  "neg": operator.neg,
  "abs": abs,
  "sign": lambda x: where(x.is_nan(), x, where(x.equals(0), 0, x.like(1)).with_sign_of(x)),
  "floor": lambda x: x.intrinsic("floor"),
  "ceil": lambda x: x.intrinsic("ceil"),
  "round_even": lambda x: x.intrinsic("nearbyint"),
  "round_away": lambda x: x.intrinsic("round"),
  "sqrt": lambda x: x.intrinsic("sqrt"),
  "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
  "is_finite": lambda x: abs(x) < math.inf,
  "eq": Expr.equals,
  "ne": lambda a, b: a.compare("une", b),
  "lt": operator.lt,
  "le": lambda a, b: b >= a,
  "gt": operator.gt,
  "ge": operator.ge,
}


def constant(dtype: DType, value: Any, lanes: int = 0) -> Val:
  """A Python or NumPy scalar as a constant, bit for bit if it already has the type."""
  type = builder.register_type(dtype, lanes)
  if not dtype.is_float:
    low, high = dtype.limits
    wrapped = bool(value) if dtype is BOOL else (int(value) - low) % (high - low + 1) + low
    return builder.const(type, wrapped)
  with np.errstate(all="ignore"):
    code = np.asarray(value).astype(dtype.numpy).view(f"u{dtype.itemsize}").item()
  if dtype not in (F32, F64):
    return builder.const(type, code)
  # A float literal would pass through a double, which can change a NaN or flush a subnormal.
  literal = f"bitcast (i{dtype.bits} {code} to {type.scalar})"
  return Val(type, f"splat ({type.scalar} {literal})" if lanes else literal)


def _flush(x: Expr) -> Expr:
  """Keeps subnormals from libm, which is not written for a processor that reads them as zero."""
  return where(conversions.is_zero(x), x.like(0).with_sign_of(x), x)


def _extremum(target: Target, name: str, a: Expr, b: Expr) -> Expr:
  """min or max, which give NaN if either operand is, and put -0 below +0."""
  if not target.is_x86 or a.is_constant or b.is_constant:
    return a.intrinsic(f"{name}imum", b)
  # x86's instruction gives its second operand for NaN and for two zeros. Its results in both orders
  # are otherwise equal, and one more instruction merges them, where LLVM would take six in all.
  if name == "min":
    return (a.at_most(b).bits() | b.at_most(a).bits()).as_float()
  return a.at_least(b).mul_add(2**-100, b.at_least(a))


def _logistic(target: Target, dtype: DType, x: Expr) -> Expr:
  """As in JAX, each step rounds to the type, and f16 avoids an exponential that would overflow."""

  def op(name: str, *operands: Expr) -> Expr:
    return _float_op(target, name, dtype, *operands)

  one = Expr(x.fn, constant(dtype, 1, x.val.type.lanes))
  decay = op("exp", op("neg", op("abs", x) if dtype is F16 else x))
  return op("div", where(x < 0, decay, one) if dtype is F16 else one, op("add", one, decay))


def _float_op(target: Target, name: str, dtype: DType, *operands: Expr) -> Expr:
  if dtype is F32 and name in ("add", "sub", "mul") and operands[0].fn.module.contracts:
    return operands[0].binary(f"f{name} contract", operands[1])
  if dtype in (BF16, F16) and name in ("neg", "abs"):
    return operands[0] ^ 0x8000 if name == "neg" else operands[0] & 0x7FFF
  if name == "logistic":
    return _logistic(target, dtype, *operands)
  wide = [conversions.widen(target, x, dtype) for x in operands]
  if name in ("min", "max"):
    result = _extremum(target, name, *wide)
  elif name in _EXACT:
    result = _EXACT[name](*wide)
  elif dtype is F64 or name not in transcendentals.FUNCTIONS:
    result = libm.call(name, *map(_flush, wide))
  else:
    result = transcendentals.FUNCTIONS[name](*wide)
  return conversions.narrow(target, result, dtype) if result.is_float else result


def emit(
  fn: Function,
  target: Target,
  name: str,
  operands: Sequence[Val],
  operand_dtypes: Sequence[DType],
  result_dtype: DType,
) -> Val:
  """Appends an op that `elementwise.check` accepts. It may end in another basic block.

  The operands have equal numbers of lanes and, like the result, their dtypes' `register_type`.
  """
  values, dtype = [Expr(fn, x) for x in operands], operand_dtypes[0]
  if name == "select":
    return fn.select(*operands)
  if name == "convert":
    return conversions.convert(target, values[0], dtype, result_dtype).val
  if name == "bitcast":
    return conversions.bitcast(values[0], result_dtype).val
  if dtype.is_float:
    return _float_op(target, name, dtype, *values).val
  return integers.apply(name, dtype, *values).val
