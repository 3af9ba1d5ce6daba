"""What straight-line code asks of a TensorCore's units, counted in registers.

A register holds `sublanes` rows of 128 words. A value's last dimension lies along the lanes and
the one before along the sublanes, except that a sum over the lanes leaves a column.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.pallas.check.tiles import LANES, round_up
from smalti.pallas.profile.tasks import Charge
from smalti.pallas.profile.tpu_chips import Hardware

_REGISTER_FILE = 64

# For one register: operations of the vector unit, and of the transcendental unit.
_FUNCTIONS: dict[str, tuple[float, float]] = {
  "bitcast": (0, 0),
  "exp2": (0, 1),
  "exp": (1, 1),
  "expm1": (6, 1),
  "log2": (0, 1),
  "log": (1, 1),
  "log1p": (7, 1),
  "tanh": (0, 1),
  "rsqrt": (0, 1),
  "sqrt": (6, 1),
  "div": (1, 1),
  "logistic": (2, 2),
  "pow": (12, 2),
  "cbrt": (12, 2),
  "erf": (1, 1),
  "fma": (2, 0),
  "min": (1, 0),
  "max": (1, 0),
  "clz": (1, 0),
  "popcount": (1, 0),
}


@dataclasses.dataclass(frozen=True)
class _Form:
  """How a value lies in registers."""

  lanes: int | None  # The dimension along them.
  sublanes: int | None
  repeats: frozenset[int] = frozenset()  # Dimensions along which all registers are the same.

  @staticmethod
  def plain(rank: int, repeats: Sequence[int] = ()) -> _Form:
    return _Form(rank - 1 if rank else None, rank - 2 if rank > 1 else None, frozenset(repeats))


class Counter:
  """Follows a kernel's operations in program order."""

  def __init__(self, kernel: ir.Kernel, hardware: Hardware) -> None:
    self._hardware = hardware
    self._forms: dict[ir.Value, _Form] = {}
    self._users: dict[ir.Value, list[ir.Op]] = collections.defaultdict(list)
    self._phases: dict[ir.Op, int] = {}  # How many reductions lie on the longest path to each.
    for op in kernel.body.walk():
      makers = [x.op for x in op.operands if x.op and x.is_array]
      waits = (self._phases[maker] + isinstance(maker, ops.Reduce) for maker in makers)
      self._phases[op] = max(waits, default=0)
      for x in dict.fromkeys((*op.operands, *(y for r in op.regions for y in r.yields))):
        self._users[x].append(op)
    # The fraction of each operation's registers that is used. The compiler drops the rest.
    self._used: dict[ir.Op, float] = {}
    for op in reversed(self._phases):
      is_tile = len(op.results) == 1 and op.result.is_array and not isinstance(op, ops.Dot)
      users = self._users[op.result] if is_tile else ()
      self._used[op] = min(1, sum(map(self._use, users))) if users else 1

  def _use(self, user: ir.Op) -> float:
    if isinstance(user, ops.Slice):
      return self._used[user] * self._registers(user.result) / max(1, self._registers(user.source))
    return 1 if user.regions else self._used[user]

  def charges(self, straight: Sequence[ir.Op]) -> list[Charge]:
    found: dict[tuple[object, ...], Charge] = {}
    for op in straight:
      for charge in (*self._charges(op), *self._spills(op)):
        key = op.loc.file, op.loc.line, charge.resource, charge.wasted, charge.note
        amount = charge.amount * self._used[op] + (found[key].amount if key in found else 0)
        found[key] = dataclasses.replace(charge, amount=amount)
    return [charge for charge in found.values() if charge.amount]

  def _form(self, x: ir.Value) -> _Form:
    return self._forms.get(x) or _Form.plain(x.rank)

  def _registers(self, x: ir.Value, bits: int | None = None, form: _Form | None = None) -> int:
    """How many different ones it takes."""
    form, bits = form or self._form(x), bits or _bits(x.dtype)
    units = {form.lanes: LANES, form.sublanes: self._hardware.sublanes * max(1, 32 // bits)}
    sizes = [-(-n // units.get(d, 1)) for d, n in enumerate(x.shape) if d not in form.repeats]
    return math.prod(sizes) * max(1, bits // 32)

  def _vector(
    self, op: ir.Op, resource: str, count: float, x: ir.Value, bits: int | None = None
  ) -> Charge:
    """`count` operations on each register of `x`."""
    form, registers = self._form(x), self._registers(x, bits)
    held = self._hardware.sublanes * LANES * 32 / (bits or _bits(x.dtype))
    wasted = 0 if form.repeats else max(0, 1 - x.size / max(1, registers * held))
    return Charge(op.loc, resource, count * registers, wasted, str(x.type) if wasted else "")

  def _charges(self, op: ir.Op) -> Iterator[Charge]:
    if isinstance(op, ops.Writing) and op.value.rank:
      yield from self._store(op)
    elif not any(x.is_array for x in (*op.operands, *op.results)):
      if isinstance(op, (ops.Elementwise, ops.Access, ops.If)):
        yield Charge(op.loc, "scalar", 1)
    elif not op.regions and op.results and op.results[0].size:
      yield from self._tile(op)

  def _tile(self, op: ir.Op) -> Iterator[Charge]:
    result = op.results[0]
    match op:
      case ops.Load():
        strides = enumerate(memory.strides(op.ref))
        repeats = [d for d, stride in strides if stride == 0 and result.shape[d] > 1]
        self._forms[result] = _Form.plain(result.rank, repeats)
        yield self._vector(op, "load", 1, result)
      case ops.Gather():
        yield self._vector(op, "load", 1, result)
        yield self._vector(op, "xlu", 1, result)
      case ops.Elementwise():
        yield from self._elementwise(op)
      case ops.Dot():
        yield from self._dot(op)
      case ops.Reduce():
        yield from self._reduce(op)
      case ops.Broadcast():
        yield from self._broadcast(op)
      case ops.Iota():
        self._forms[result] = _Form.plain(
          result.rank, [d for d in range(result.rank) if d != op.dim]
        )
        yield self._vector(op, "vpu", 1, result)
      case ops.Transpose():
        yield from self._transpose(op)
      case ops.Reshape():
        yield from self._reshape(op)
      case ops.Slice():
        offsets = [start.known or 0 for start in op.starts]
        yield from self._shift(op, op.source, result, offsets)
      case ops.Concatenate():
        shared = frozenset.intersection(*(self._form(piece).repeats for piece in op.pieces))
        self._forms[result] = _Form.plain(result.rank, sorted(shared - {op.dim}))
        start = 0
        for piece in op.pieces:
          yield from self._shift(
            op, result, piece, [start * (d == op.dim) for d in range(result.rank)]
          )
          start += piece.shape[op.dim]
      case ops.Annotate():
        self._forms[result] = self._form(op.source)

  def _store(self, op: ops.Writing) -> Iterator[Charge]:
    x, plain = op.value, _Form.plain(op.value.rank)
    yield Charge(op.loc, "store", self._registers(x, form=plain))
    if self._form(x).lanes != plain.lanes or isinstance(op, ops.Scatter):
      yield Charge(op.loc, "xlu", self._registers(x))

  def _spills(self, op: ir.Op) -> Iterator[Charge]:
    """A large value is used as it comes, or kept in VMEM for users that wait for a reduction."""
    for x in op.results:
      if x.is_array and (count := 1.0 * self._registers(x)) > _REGISTER_FILE:
        later = {self._phases[user] for user in self._users[x]} - {self._phases[op]}
        # The MXUs give so many columns at a time. A row that is no longer stays in registers.
        count *= max(0, 1 - self._hardware.mxus * self._hardware.mxu_size / x.shape[-1])
        if later and isinstance(op, (ops.Elementwise, ops.Dot)):
          yield Charge(op.loc, "store", count)
          yield Charge(op.loc, "load", count * len(later))

  def _elementwise(self, op: ops.Elementwise) -> Iterator[Charge]:
    result, forms = op.result, [self._form(x) for x in op.args]
    repeats = frozenset.intersection(*(form.repeats for form in forms))
    varied = next((form for form in forms if len(form.repeats) < result.rank), forms[0])
    self._forms[result] = dataclasses.replace(varied, repeats=repeats)
    dtype = op.args[-1].dtype
    if op.kind == "convert":
      yield self._vector(op, "vpu", self._conversion(dtype, result.dtype), result, 32)
      return
    vector, special = _FUNCTIONS.get(op.kind, (op.cost, 0))
    if not dtype.is_float:
      vector, special = {"mul": (4, 0), "div": (30, 0), "rem": (30, 0)}.get(op.kind, (vector, 0))
    is_packed = dtype is dtypes.BF16 and self._hardware.generation >= 6
    bits = (
      _bits(dtype)
      if is_packed or op.kind in ("select", "and", "or", "xor", "not", "bitcast")
      else 32
    )
    if bits > _bits(dtype):  # Operands are unpacked, and the result is packed again.
      vector += 0.5 + sum(not form.repeats for form in forms)
    yield self._vector(op, "vpu", vector, result, bits)
    # A divisor that repeats has its reciprocal taken once.
    yield self._vector(op, "eup", special, op.args[-1] if op.kind == "div" else result, bits)

  def _conversion(self, old: dtypes.DType, new: dtypes.DType) -> float:
    """Operations for each register of 32-bit elements. It goes by way of those."""

    def packing(dtype: dtypes.DType, is_result: bool) -> float:
      if _bits(dtype) >= 32:
        return 0
      is_emulated = dtype.is_float and dtype.bits < 16 and not self._multiplies(dtype)
      return 6 if is_emulated else (1 - dtype.bits / 32 if is_result else 1)

    changes_kind = old.is_float != new.is_float or dtypes.BOOL in (old, new)
    return packing(old, False) + changes_kind + packing(new, True)

  def _multiplies(self, dtype: dtypes.DType) -> bool:
    """Whether the chip has instructions for this narrow float."""
    return self._hardware.generation >= 7 or dtype.name in ("float8_e5m2", "float8_e4m3b11fnuz")

  def _dot(self, op: ops.Dot) -> Iterator[Charge]:
    hardware, size = self._hardware, self._hardware.mxu_size
    (*batch, m, k), n = op.lhs.shape, op.rhs.shape[-1]
    kinds = {_kind(x.dtype) for x in (op.lhs, op.rhs)}
    kind = kinds.pop() if len(kinds) == 1 else "bf16"
    speed = hardware.flops.get(kind, hardware.flops["bf16"]) / hardware.flops["bf16"]
    deep, wide = -(-k // size), -(-n // size)
    weights = math.prod(batch) * deep * wide
    rows = round_up(m, hardware.sublanes)
    wasted = 1 - m * k * n / (rows * deep * wide * size * size)
    note = f"[{m},{k}] x [{k},{n}]" if wasted else ""
    passes = op.passes
    yield Charge(op.loc, "stream", weights * rows * passes / speed, wasted, note)
    yield Charge(op.loc, "latch", weights * size * passes * min(16, op.rhs.dtype.bits) / 16)
    yield self._vector(op, "load", wide - 1, op.lhs)
    if not hardware.accumulates:
      yield self._vector(op, "vpu", deep * passes - 1, op.result)
    for x in op.lhs, op.rhs:
      if x.dtype.bits < 16 and (speed == 1 or (x.dtype.is_float and not self._multiplies(x.dtype))):
        if not (x.dtype.is_float and self._multiplies(x.dtype)):
          yield self._vector(op, "vpu", self._conversion(x.dtype, dtypes.BF16), x, 32)
      elif x.dtype.bits == 32:
        yield self._vector(op, "vpu", 0.5, x)

  def _reduce(self, op: ops.Reduce) -> Iterator[Charge]:
    x, result, form = op.source, op.result, self._form(op.source)
    kept = [d for d in range(x.rank) if d not in op.dims]
    lanes, sublanes = (kept.index(d) if d in kept else None for d in (form.lanes, form.sublanes))  # type: ignore[arg-type]
    self._forms[result] = _Form(lanes, sublanes)
    left = self._registers(result, 32)
    yield Charge(op.loc, "vpu", max(0, self._registers(x, 32) - left))
    if form.lanes in op.dims:
      yield Charge(op.loc, "xlu", left)
    if form.sublanes in op.dims:  # By halves: a rotation and an operation for each.
      yield Charge(op.loc, "vpu", left * 2 * math.log2(self._hardware.sublanes))

  def _broadcast(self, op: ops.Broadcast) -> Iterator[Charge]:
    x, result, form = op.source, op.result, self._form(op.source)
    varying = [d for i, d in enumerate(op.dims) if x.shape[i] > 1 and i not in form.repeats]
    repeats = [d for d in range(result.rank) if d not in varying and result.shape[d] > 1]
    plain = self._forms[result] = _Form.plain(result.rank, repeats)
    lanes = None if form.lanes is None or x.shape[form.lanes] == 1 else op.dims[form.lanes]
    if lanes in varying and lanes != plain.lanes:  # A row becomes a column.
      yield Charge(op.loc, "xlu", self._registers(result))
    elif (
      varying
      and plain.lanes in repeats
      and form.lanes is not None
      and form.lanes not in form.repeats
    ):
      yield Charge(op.loc, "xlu", self._registers(result))
    elif plain.lanes in varying and lanes != plain.lanes:  # A column becomes a row.
      yield Charge(op.loc, "xlu", self._registers(x))
    elif form.lanes is None and result.shape[-1] == 1:  # A sum has filled the lanes already.
      self._forms[result] = dataclasses.replace(plain, lanes=None)

  def _transpose(self, op: ops.Transpose) -> Iterator[Charge]:
    result, form = op.result, self._form(op.source)
    self._forms[result] = _Form.plain(result.rank, [op.order.index(d) for d in form.repeats])
    # The MXU takes its weights either way round.
    if all(isinstance(user, ops.Dot) and user.lhs is not result for user in self._users[result]):
      return
    if op.order[-1] != result.rank - 1:
      yield Charge(op.loc, "xlu", max(self._registers(op.source), self._registers(result)))
    elif op.order[-2] != result.rank - 2:
      yield self._vector(op, "vpu", 3, result)

  def _reshape(self, op: ops.Reshape) -> Iterator[Charge]:
    x, result, form = op.source, op.result, self._form(op.source)
    old, new = ([d for d, n in enumerate(v.shape) if n > 1] for v in (x, result))
    if [x.shape[d] for d in old] == [result.shape[d] for d in new]:  # Only ones come and go.
      moved: dict[int | None, int] = dict(zip(old, new))
      repeats = frozenset(moved[d] for d in form.repeats if d in moved)
      plain = _Form.plain(result.rank, tuple(repeats))
      if form.lanes is None and moved.get(form.sublanes) is not None:
        self._forms[result] = _Form(None, moved[form.sublanes], repeats)
      else:
        self._forms[result] = plain
        if form.lanes in moved and moved[form.lanes] != plain.lanes:
          yield Charge(op.loc, "xlu", self._registers(result))
      return
    if form.repeats:  # As from `jnp.tile`: whole registers are laid side by side for nothing.
      doublings = math.log2(LANES / math.gcd(x.shape[-1], LANES)) * (
        x.shape[-1] != result.shape[-1]
      )
      yield Charge(op.loc, "xlu", self._registers(x) * doublings)
      return
    most = max(self._registers(x), self._registers(result))
    if x.shape[-1] % LANES or result.shape[-1] % LANES:
      yield Charge(op.loc, "xlu", most * (x.shape[-1] != result.shape[-1]))
    if x.shape[-1] != result.shape[-1] or self._registers(x) != self._registers(result):
      yield from (Charge(op.loc, resource, most) for resource in ("store", "load"))

  def _shift(
    self, op: ir.Op, whole: ir.Value, part: ir.Value, offsets: Sequence[int]
  ) -> Iterator[Charge]:
    """A part that does not begin at the edge of a register is rotated."""
    form = self._form(whole)
    if isinstance(op, ops.Slice) and part.rank == whole.rank:
      self._forms[part] = form
    if form.lanes is not None and offsets[form.lanes] % LANES:
      yield self._vector(op, "xlu", 1, part)
      yield self._vector(op, "vpu", 1, part)
    elif form.sublanes is not None and offsets[form.sublanes] % self._hardware.sublanes:
      yield self._vector(op, "vpu", 2, part)


class SparseCoreCounter(Counter):
  """A subcore issues one operation on a short vector in each cycle."""

  def _charges(self, op: ir.Op) -> Iterator[Charge]:
    tiles = [x for x in (*op.operands, *op.results) if not x.is_ref]
    if any(x.size > LANES for x in tiles):  # It is in the body of a TensorCore beside them.
      yield from super()._charges(op)
    elif isinstance(op, (ops.Elementwise, ops.Access, ops.Reduce, ops.Iota)) and tiles:
      words = max(x.size * _bits(x.dtype) / 32 for x in tiles)
      yield Charge(op.loc, "subcore", math.ceil(words / self._hardware.subcore_lanes))


def _bits(dtype: dtypes.DType) -> int:
  return 32 if dtype is dtypes.BOOL else dtype.bits


def _kind(dtype: dtypes.DType) -> str:
  if dtype.bits > 8:
    return "bf16"
  return "fp8" if dtype.is_float else f"int{max(4, dtype.bits)}"
