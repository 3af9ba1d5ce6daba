"""What a warpgroup's arithmetic asks of an SM, counted in the instructions of one of its warps."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.pallas.check.tiles import round_up
from smalti.pallas.profile import transfers
from smalti.pallas.profile.gpu_chips import SMEM_BYTES, THREADS, Hardware
from smalti.pallas.profile.tasks import Charge


class _Mix(NamedTuple):
  """Instructions for one element of each thread."""

  fma: float = 0  # Sums and products.
  alu: float = 0  # Comparisons, selections and bits, at half the rate.
  sfu: float = 0


_ALU = "min max select eq ne lt le gt ge and or xor shl shr_logical shr_arith is_finite"
_APPROXIMATE = {
  **dict.fromkeys("bitcast neg abs not".split(), _Mix()),  # They modify another's operand.
  **dict.fromkeys("add sub mul fma".split(), _Mix(1)),
  **dict.fromkeys(_ALU.split(), _Mix(0, 1)),
  **dict.fromkeys("exp2 log2 tanh rsqrt sqrt floor ceil round_even".split(), _Mix(0, 0, 1)),
  **dict.fromkeys("exp log sin cos div".split(), _Mix(1, 0, 1)),
  "logistic": _Mix(2, 0, 2),
  "erf": _Mix(10, 8, 1),
}
# Without `approx_math`, these are the routines of CUDA's library.
_EXACT = _APPROXIMATE | {
  "exp2": _Mix(2, 1, 1),
  "exp": _Mix(6, 1, 1),
  "log": _Mix(16, 6),
  "log2": _Mix(16, 6),
  "tanh": _Mix(11, 4, 2),
  "sqrt": _Mix(4, 2, 1),
  "logistic": _Mix(12, 2, 2),
  "sin": _Mix(14, 8, 1),
  "cos": _Mix(14, 8, 1),
}
_BITWISE = "and", "or", "xor"
_ROWS, _COLUMNS = 32, 4  # How many threads an accumulator's rows and columns are dealt out to.
_SHUFFLES = 2  # To combine the threads of one row.


class Counter:
  def __init__(self, kernel: ir.Kernel, hardware: Hardware) -> None:
    self._hardware = hardware
    self._mixes = _EXACT if kernel.cluster and kernel.cluster.exact_math else _APPROXIMATE
    self._users: dict[ir.Value, list[ir.Op]] = collections.defaultdict(list)
    self._varying: dict[ir.Value, frozenset[int]] = {}
    self._addresses: set[ir.Value] = set()
    for op in kernel.body.walk():
      for x in (*op.operands, *(y for region in op.regions for y in region.yields)):
        self._users[x].append(op)
      if (dims := self._dims_of_result(op)) is not None:
        self._varying[op.result] = frozenset(dims)
      if isinstance(op, ops.Elementwise) and self._is_addressing(op):
        self._addresses.add(op.result)

  def _is_addressing(self, op: ops.Elementwise) -> bool:
    """Only the frontend's own indices have 64 bits. On the chip they are a layout's offsets."""
    is_mask = all(x.dtype is dtypes.BOOL and x in self._addresses for x in op.args)
    return is_mask or any(x.dtype is dtypes.I64 for x in (*op.args, op.result))

  def _dims(self, x: ir.Value) -> frozenset[int]:
    """Those along which its elements differ."""
    return self._varying.get(x, frozenset(range(x.rank)))

  def _dims_of_result(self, op: ir.Op) -> Sequence[int] | None:
    match op:
      case ops.Iota():
        return [op.dim]
      case ops.Broadcast():
        return [op.dims[d] for d in self._dims(op.source) if op.source.shape[d] > 1]
      case ops.Elementwise() | ops.Annotate():
        return [d for x in op.operands for d in self._dims(x)]
    return None

  def elements(self, x: ir.Value) -> float:
    """How many different ones a thread holds."""
    dims = self._dims(x)
    count = math.prod(x.shape[d] for d in dims)
    if not dims or (x.rank == 1 and count > 2 * THREADS):
      return count / THREADS if dims else 0
    if len(dims) == 1:
      return count / (_COLUMNS if x.rank > 1 and x.rank - 1 in dims else _ROWS)
    return count / THREADS

  def charges(self, straight: Sequence[ir.Op]) -> list[Charge]:
    found: dict[tuple[object, ...], Charge] = {}
    for charge in (charge for op in straight for charge in self._charges(op) if charge.amount):
      key = charge.place.file, charge.place.line, charge.resource, charge.note
      amount = charge.amount + (found[key].amount if key in found else 0)
      found[key] = dataclasses.replace(charge, amount=amount)
    loads = [op for op in straight if isinstance(op, ops.Reading) and transfers.is_in_hbm(op.ref)]
    # Loads from GMEM are issued together, so that only one's latency shows.
    return [*found.values(), *(Charge(op.loc, "load latency", 1) for op in loads[:1])]

  def _charges(self, op: ir.Op) -> Iterator[Charge]:
    match op:
      case ops.Elementwise() if op.result.is_array and op.result not in self._addresses:
        yield from self._instructions(op, self._mix(op), self.elements(op.result))
      case ops.Reduce() if op.source.dtype.is_float:
        mix, left = self._mixes[op.kind], self.elements(op.result)
        yield from self._instructions(op, mix, self.elements(op.source) + _SHUFFLES * left)
        yield Charge(op.loc, "smem", _SHUFFLES * left * 4 * THREADS)
      case ops.Dot():
        yield self.product(op, frozenset())
      case ops.Access() if (x := op.value if isinstance(op, ops.Writing) else op.result).is_array:
        space, count = memory.buffer(min(memory.roots(op.ref), key=_serial)).space, x.size
        if space is ir.Space.TMEM:
          yield Charge(op.loc, "tmem", count * x.dtype.bits / 8)
        elif space not in (ir.Space.REGS, ir.Space.TEMP, ir.Space.BARRIER, ir.Space.CONSTANT):
          yield Charge(op.loc, "smem", count * x.dtype.bits / 8)  # GMEM's way is through it too.

  def _instructions(self, op: ir.Op, mix: _Mix, count: float) -> Iterator[Charge]:
    return (Charge(op.loc, resource, each * count) for resource, each in zip(mix._fields, mix))

  def _mix(self, op: ops.Elementwise) -> _Mix:
    dtype, users = op.args[-1].dtype, self._users[op.result]
    only = users[0].kind if len(users) == 1 and isinstance(users[0], ops.Elementwise) else ""
    if op.kind == "convert":
      return _conversion(dtype, op.result.dtype)
    if op.kind == "mul" and only in ("add", "sub"):  # The two are one multiply-add.
      first = users[0].operands[0]  # Of two products, only the first is.
      return _Mix(float(first is not op.result and bool(ops.computing(first, "mul"))))
    if op.kind in _BITWISE and only in _BITWISE:  # One instruction takes three operands.
      return _Mix(0, 0.25)
    if op.kind in ("div", "rem") and not dtype.is_float:
      return _Mix(2, 2) if op.args[1].known else _Mix(10, 10, 2)
    if op.kind == "div" and self.elements(op.args[1]) < self.elements(op.result):
      return _Mix(1)  # The reciprocal is taken once.
    mix = self._mixes.get(op.kind, _Mix(op.cost))
    is_paired = dtype.bits == 16 and op.kind in ("add", "sub", "mul", "fma", "min", "max")
    return _Mix(*(count / 2 for count in mix)) if is_paired else mix

  def product(self, op: ops.Dot, beside: frozenset[ir.Op], pair: int = 1) -> Charge:
    """The cycles of one SM's tensor cores. `beside` has the rest of the instruction.

    An instruction has a fixed number of rows, and reads its operands in SMEM again for each.
    """
    (*batch, m, k), n = op.lhs.shape, op.rhs.shape[-1]
    lhs, rhs = (_as_given(x, beside) for x in (op.lhs, op.rhs))
    bits = max(lhs.dtype.bits, rhs.dtype.bits)
    height = {"wgmma": 64, "tcgen05": 128}.get(op.unit, 16)
    passes = math.prod(batch) * -(-m // height)
    rate = self._hardware.sm_flops * 16 / bits
    if op.unit not in ("wgmma", "tcgen05"):  # The older instructions have not kept pace.
      rate = min(rate, 2560 * 16 / bits)
    useful = 2 * math.prod(batch) * m * n * k / rate
    cycles = 2 * passes * height * round_up(n, 8) * k / rate
    read = (height * _is_in_smem(lhs) + n * _is_in_smem(rhs)) / pair * k * bits / 8
    cycles = max(cycles, passes * read / SMEM_BYTES)
    note = f"[{m},{k}] x [{k},{n * pair}]" if cycles > useful else ""
    return Charge(op.loc, "tensor", cycles, 1 - useful / cycles if note else 0, note)


def flops(op: ops.Dot) -> int:
  return 2 * op.result.size * op.lhs.shape[-1]


def _serial(x: ir.Value) -> int:
  return x.serial


def _as_given(x: ir.Value, beside: frozenset[ir.Op]) -> ir.Value:
  """An operand, before the widening and scaling that its instruction does."""
  while x.op in beside and not getattr(x.op, "in_memory", False):
    tiles = [y for y in x.op.operands if y.is_array and y.dtype is not dtypes.BOOL]
    if not tiles:
      break
    x = tiles[0]
  return x


def _is_in_smem(x: ir.Value) -> bool:
  load = isinstance(x.op, ops.Annotate) and x.op.in_memory and x.op.source.made_by(ops.Reading)
  spaces = {memory.buffer(root).space for root in memory.roots(load.ref)} if load else set()
  return bool(load) and ir.Space.TMEM not in spaces


def _conversion(old: dtypes.DType, new: dtypes.DType) -> _Mix:
  if old.is_float and new.is_float:  # Narrow floats are made and taken apart in pairs.
    return _Mix(0, 0.5) if new.bits < old.bits else _Mix(0.5, 0.5)
  if new.is_float:  # Narrow integers are put in a float's fraction, which is then corrected.
    return _Mix(0.5, 1) if old.bits <= 8 else _Mix(0, 1)
  return _Mix(0, 0, 1) if old.is_float else _Mix(0, 0.5 * (old.bits != new.bits))
