"""Interval arithmetic on integers and booleans, which proves most accesses in range."""

from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes

Interval = tuple[int, int]


def of(value: ir.Value) -> Interval:
  return value.bounds or value.dtype.limits


def _corners(f: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
  values = [f(x, y) for x in a for y in b]
  return min(values), max(values)


def _truncating_division(a: int, b: int) -> int:
  return a // b if a >= 0 else -(-a // b)


def _remainder(a: Interval, b: Interval) -> Interval | None:
  if b[0] <= 0:
    return None
  if a[1] < 0 and (mirrored := _remainder((-a[1], -a[0]), b)):
    return -mirrored[1], -mirrored[0]
  if b[0] == b[1] and a[0] >= 0 and a[0] // b[0] == a[1] // b[0]:
    return a[0] % b[0], a[1] % b[0]
  return max(min(a[0], 0), 1 - b[1]), min(max(a[1], 0), b[1] - 1)


def _less(a: Interval, b: Interval) -> Interval:
  return int(a[1] < b[0]), int(a[0] < b[1])


def _equal(a: Interval, b: Interval) -> Interval:
  return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _negated(a: Interval) -> Interval:
  return 1 - a[1], 1 - a[0]


def _exact(f: Callable[[int, int], int], a: Interval, b: Interval) -> Interval | None:
  return _corners(f, a, b) if a[0] == a[1] and b[0] == b[1] else None


def _and(a: Interval, b: Interval) -> Interval | None:
  ceilings = [high for low, high in (a, b) if low >= 0]
  return _exact(int.__and__, a, b) or ((0, min(ceilings)) if ceilings else None)


def _or(a: Interval, b: Interval) -> Interval | None:
  if min(a[0], b[0]) < 0:
    return _exact(int.__or__, a, b)
  return _exact(int.__or__, a, b) or (max(a[0], b[0]), (1 << max(a[1], b[1]).bit_length()) - 1)


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
  if condition[0] == condition[1]:
    return a if condition[0] else b
  return min(a[0], b[0]), max(a[1], b[1])


def _shift(f: Callable[[int, int], int], a: Interval, b: Interval) -> Interval | None:
  return _corners(f, a, b) if a[0] >= 0 and 0 <= b[0] and b[1] < 64 else None


_RULES: dict[str, Callable[..., Interval | None]] = {
  "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
  "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
  "mul": lambda a, b: _corners(int.__mul__, a, b),
  "div": lambda a, b: _corners(_truncating_division, a, b) if b[0] > 0 else None,
  "rem": _remainder,
  "neg": lambda a: (-a[1], -a[0]),
  "sign": lambda a: (max(-1, min(a[0], 1)), max(-1, min(a[1], 1))),
  "min": lambda a, b: _corners(min, a, b),
  "max": lambda a, b: _corners(max, a, b),
  "and": _and,
  "or": _or,
  "xor": lambda a, b: _exact(int.__xor__, a, b),
  "shl": lambda a, b: _shift(int.__lshift__, a, b),
  "shr_logical": lambda a, b: _shift(int.__rshift__, a, b),
  "shr_arith": lambda a, b: _corners(int.__rshift__, a, b) if b[0] >= 0 else None,
  "lt": _less,
  "gt": lambda a, b: _less(b, a),
  "ge": lambda a, b: _negated(_less(a, b)),
  "le": lambda a, b: _negated(_less(b, a)),
  "eq": _equal,
  "ne": lambda a, b: _negated(_equal(a, b)),
  "select": _select,
  "convert": lambda a: a,
}


def infer(name: str, operands: Sequence[Interval], dtype: dtypes.DType) -> Interval | None:
  """Bounds on an elementwise operation's result, given bounds on its integer operands."""
  if name == "not" and dtype is dtypes.BOOL:
    return _negated(operands[0])
  if name == "shr_arith" and operands[0][1] >> dtype.bits - 1 > 0:
    return None  # It takes the top bit of an unsigned integer for a sign.
  result = _RULES[name](*operands) if name in _RULES else None
  low, high = dtype.limits
  # What may leave the type's range wraps around, and could then be anything.
  return result if result and low <= result[0] and result[1] <= high else None
