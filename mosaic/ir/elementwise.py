"""The elementwise ops of the tile IR, and the element types that each accepts.

All operands of an op have one shape. Each op means what the `jax.lax` op of that name does.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from smalti.mosaic.ir import dtypes

Form = Literal["uniform", "predicate", "select", "convert", "bitcast"]


@dataclasses.dataclass(frozen=True)
class Signature:
  """What an op takes and gives.

  Attributes:
    arity: the number of operands.
    kinds: the kinds of element that it computes on.
    cost: roughly how many vector instructions it takes on 32-bit elements.
    form: how the types relate. A `uniform` op has one type throughout, and a `predicate` gives
      bool for operands of one type.
    is_total: whether any operands will do. If not, only a pass that has proved them fit makes it.
  """

  arity: int
  kinds: tuple[dtypes.Kind, ...]
  cost: int
  form: Form = "uniform"
  is_total: bool = True


_FLOAT: tuple[dtypes.Kind, ...] = ("float",)
_INTEGER: tuple[dtypes.Kind, ...] = ("int", "uint")
_BITS: tuple[dtypes.Kind, ...] = ("bool", *_INTEGER)
_NUMBER = _INTEGER + _FLOAT
_ANY = _BITS + _FLOAT

OPS: dict[str, Signature] = {
  "add": Signature(2, _ANY, 1),
  "sub": Signature(2, _NUMBER, 1),
  "mul": Signature(2, _ANY, 1),
  "mulhi": Signature(2, _INTEGER, 6),
  "fma": Signature(3, _FLOAT, 1),  # a * b + c, rounded once.
  "div": Signature(2, _NUMBER, 8),
  "rem": Signature(2, _NUMBER, 20),
  "neg": Signature(1, _NUMBER, 1),
  "abs": Signature(1, _NUMBER, 1),
  "sign": Signature(1, _NUMBER, 4),
  "min": Signature(2, _ANY, 3),
  "max": Signature(2, _ANY, 3),
  "and": Signature(2, _BITS, 1),
  "or": Signature(2, _BITS, 1),
  "xor": Signature(2, _BITS, 1),
  "not": Signature(1, _BITS, 1),
  "shl": Signature(2, _INTEGER, 1),
  "shr_logical": Signature(2, _INTEGER, 1),
  "shr_arith": Signature(2, _INTEGER, 1),
  "popcount": Signature(1, _INTEGER, 10),
  "clz": Signature(1, _INTEGER, 16),
  **{name: Signature(2, _ANY, 1, "predicate") for name in ("eq", "ne", "lt", "le", "gt", "ge")},
  "is_finite": Signature(1, _FLOAT, 2, "predicate"),
  "select": Signature(3, _ANY, 1, "select"),  # Of the condition, if true, and if false.
  "convert": Signature(1, _ANY, 2, "convert"),
  "bitcast": Signature(1, _NUMBER, 0, "bitcast"),
  "floor": Signature(1, _FLOAT, 1),
  "ceil": Signature(1, _FLOAT, 1),
  "round_even": Signature(1, _FLOAT, 1),
  "round_away": Signature(1, _FLOAT, 4),
  "sqrt": Signature(1, _FLOAT, 8),
  "rsqrt": Signature(1, _FLOAT, 16),
  "cbrt": Signature(1, _FLOAT, 70),
  "exp": Signature(1, _FLOAT, 14),
  "exp_nonpositive": Signature(1, _FLOAT, 13, is_total=False),  # For f32 that is not above 0.
  "exp2": Signature(1, _FLOAT, 13),
  "expm1": Signature(1, _FLOAT, 22),
  "log": Signature(1, _FLOAT, 24),
  "log2": Signature(1, _FLOAT, 24),
  "log1p": Signature(1, _FLOAT, 36),
  "pow": Signature(2, _FLOAT, 90),
  "tanh": Signature(1, _FLOAT, 28),
  "logistic": Signature(1, _FLOAT, 24),
  "erf": Signature(1, _FLOAT, 36),
  "erfc": Signature(1, _FLOAT, 45),
  "lgamma": Signature(1, _FLOAT, 500),
  "sin": Signature(1, _FLOAT, 36),
  "cos": Signature(1, _FLOAT, 36),
  "tan": Signature(1, _FLOAT, 44),
  "atan2": Signature(2, _FLOAT, 40),
}


def check(
  name: str, operand_dtypes: Sequence[dtypes.DType], result_dtype: dtypes.DType
) -> str | None:
  """What is wrong with applying `name` to these types, or None."""
  signature = OPS.get(name)
  if signature is None:
    return f"there is no elementwise op {name!r}"
  if len(operand_dtypes) != signature.arity:
    return f"{name} takes {signature.arity} operands, not {len(operand_dtypes)}"
  if signature.form == "select":
    condition, *operand_dtypes = operand_dtypes
    if condition is not dtypes.BOOL:
      return f"the condition of select must be bool, not {condition}"
  dtype = operand_dtypes[0]
  if any(other is not dtype for other in operand_dtypes):
    return f"the operands of {name} must have one type, not {list(operand_dtypes)}"
  if dtype.kind not in signature.kinds:
    return f"{name} is not defined on {dtype}"
  if signature.form == "convert":
    return None
  if signature.form == "bitcast":
    same_width = dtype.bits == result_dtype.bits
    return None if same_width else f"bitcast cannot change the width: {dtype} to {result_dtype}"
  expected = dtypes.BOOL if signature.form == "predicate" else dtype
  if result_dtype is not expected:
    return f"{name} of {dtype} gives {expected}, not {result_dtype}"
  return None
