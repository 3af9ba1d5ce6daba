"""LLVM values with Python's operators, so that numerical code reads as its formulas."""

import dataclasses
from collections.abc import Sequence

from smalti.mosaic.cpu.llvm import builder

_BITS_OF_FLOAT = {"float": "i32", "double": "i64"}
_FLOAT_OF_BITS = {"i32": "float", "i64": "double"}


@dataclasses.dataclass(frozen=True)
class Expr:
  """A scalar or vector; operating on it appends instructions to `fn`.

  Integers count as signed, comparisons with NaN are false, and floats round after every operator.
  A Python number stands for a constant of the other operand's type.
  """

  fn: builder.Function
  val: builder.Val

  @property
  def scalar(self) -> str:
    return self.val.type.scalar

  @property
  def is_float(self) -> bool:
    return self.scalar in _BITS_OF_FLOAT

  @property
  def width(self) -> int:
    return int(_BITS_OF_FLOAT.get(self.scalar, self.scalar)[1:])

  @property
  def is_constant(self) -> bool:
    return not self.val.name.startswith("%")

  def like(self, value: "Operand") -> "Expr":
    if isinstance(value, Expr):
      return value
    return Expr(self.fn, builder.const(self.val.type, value))

  def binary(self, opcode: str, other: "Operand") -> "Expr":
    return Expr(self.fn, self.fn.binary(opcode, self.val, self.like(other).val))

  def compare(self, predicate: str, other: "Operand") -> "Expr":
    return Expr(self.fn, self.fn.compare(predicate, self.val, self.like(other).val))

  def intrinsic(self, name: str, *others: "Operand") -> "Expr":
    return Expr(self.fn, self.fn.intrinsic(name, self.val, *(self.like(x).val for x in others)))

  def cast(self, opcode: str, scalar: str) -> "Expr":
    return Expr(self.fn, self.fn.cast(opcode, self.val, self.val.type.of(scalar)))

  def resize(self, width: int, *, signed: bool = False) -> "Expr":
    """An integer truncated or extended."""
    return self.cast("trunc" if width < self.width else "sext" if signed else "zext", f"i{width}")

  def bits(self) -> "Expr":
    return self.cast("bitcast", f"i{self.width}")

  def as_float(self) -> "Expr":
    return self.cast("bitcast", _FLOAT_OF_BITS[self.scalar])

  def __add__(self, other: "Operand") -> "Expr":
    return self.binary("fadd" if self.is_float else "add", other)

  def __sub__(self, other: "Operand") -> "Expr":
    return self.binary("fsub" if self.is_float else "sub", other)

  def __rsub__(self, other: float) -> "Expr":
    return self.like(other) - self

  def __mul__(self, other: "Operand") -> "Expr":
    return self.binary("fmul" if self.is_float else "mul", other)

  def __truediv__(self, other: "Operand") -> "Expr":
    return self.binary("fdiv", other)

  def __rtruediv__(self, other: float) -> "Expr":
    return self.like(other) / self

  def __neg__(self) -> "Expr":
    if self.is_float:
      return Expr(self.fn, self.fn.emit(self.val.type, f"fneg {self.val}"))
    return 0 - self

  def __abs__(self) -> "Expr":
    return self.intrinsic("fabs") if self.is_float else self.intrinsic("smax", -self)

  def __and__(self, other: "Operand") -> "Expr":
    return self.binary("and", other)

  def __or__(self, other: "Operand") -> "Expr":
    return self.binary("or", other)

  def __xor__(self, other: "Operand") -> "Expr":
    return self.binary("xor", other)

  def __invert__(self) -> "Expr":
    return self ^ -1

  def __lshift__(self, other: "Operand") -> "Expr":
    return self.binary("shl", other)

  def __rshift__(self, other: "Operand") -> "Expr":
    """Shifts zeros in."""
    return self.binary("lshr", other)

  def __lt__(self, other: "Operand") -> "Expr":
    return self.compare("olt" if self.is_float else "slt", other)

  def __gt__(self, other: "Operand") -> "Expr":
    return self.compare("ogt" if self.is_float else "sgt", other)

  def __ge__(self, other: "Operand") -> "Expr":
    return self.compare("oge" if self.is_float else "sge", other)

  def equals(self, other: "Operand") -> "Expr":
    return self.compare("oeq" if self.is_float else "eq", other)

  def is_nan(self) -> "Expr":
    return self.compare("uno", 0)

  def at_least(self, bound: "Operand") -> "Expr":
    """Keeps NaN, in the form that is one x86 instruction."""
    return where(self < bound, bound, self)

  def at_most(self, bound: "Operand") -> "Expr":
    """Keeps NaN, in the form that is one x86 instruction."""
    return where(self > bound, bound, self)

  def with_sign_of(self, other: "Expr") -> "Expr":
    return self.intrinsic("copysign", other)

  def mul_add(self, factor: "Operand", addend: "Operand") -> "Expr":
    """Fused where the processor can."""
    return self.intrinsic("fmuladd", factor, addend)

  def polynomial(self, coefficients: Sequence[float]) -> "Expr":
    """Horner's rule; the lowest power comes first."""
    result = self.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
      result = result.mul_add(self, coefficient)
    return result


Operand = Expr | float


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
  """Selects by lane. One of `a` and `b` may be a number."""
  typed = a if isinstance(a, Expr) else b
  assert isinstance(typed, Expr)
  return Expr(typed.fn, typed.fn.select(condition.val, typed.like(a).val, typed.like(b).val))
