"""What the TPU's compiler can prove of an integer scalar.

It proves less than is true, and it is its proofs that decide whether a kernel compiles: it sees
through sums, constant factors, selections and `multiple_of`, but not shifts, branches or loops.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from smalti.pallas.check.formulas import Formula


@dataclasses.dataclass(frozen=True)
class Scalar:
  factor: int = 1  # It is proven to be a multiple of this.
  value: int | None = None
  vague: bool = False  # The compiler may know more, as it does of an unrolled loop's index.
  # What it is in truth, which the compiler need not see.
  formula: Formula = dataclasses.field(default=None, compare=False)

  @staticmethod
  def constant(value: int) -> "Scalar":
    return Scalar(abs(value), value, formula=value)

  def may_be_multiple_of(self, n: int) -> bool:
    return self.vague or self.factor % n == 0


_FOLDS: dict[str, Callable[..., Any]] = {
  **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
  **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
  "min": min,
  "max": max,
  "and": operator.and_,
  "or": operator.or_,
  "select_n": lambda which, *cases: cases[min(max(which, 0), len(cases) - 1)],
}


def apply(name: str, operands: Sequence[Scalar], params: Mapping[str, Any]) -> Scalar:
  """The result of the primitive `name`."""
  if name in ("convert_element_type", "stage", "copy", "pvary"):
    return operands[0]
  if operands and all(x.value is not None for x in operands):
    if name == "multiple_of":
      return operands[0]
    fold = _FOLDS.get(name)
    return Scalar.constant(int(fold(*(x.value for x in operands)))) if fold else Scalar(vague=True)
  factor = _factor(name, operands, params)
  return Scalar(factor, vague=any(x.vague for x in operands))


def _factor(name: str, operands: Sequence[Scalar], params: Mapping[str, Any]) -> int:
  factors = [x.factor for x in operands]
  match name:
    case "add" | "sub" | "neg" | "min" | "max" | "rem" | "clamp":
      return math.gcd(*factors)
    case "select_n":
      return math.gcd(*factors[1:])
    case "mul" if any(x.value is not None for x in operands):
      return math.prod(factors)
    case "mul":
      return math.lcm(*factors)
    case "div" if operands[1].value and factors[0] % factors[1] == 0:
      return factors[0] // factors[1]
    case "and":
      return max(factor & -factor for factor in factors)
    case "multiple_of":
      return math.lcm(factors[0], *params["values"])
  return 1
