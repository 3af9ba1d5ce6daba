"""Carries shadows through branches and loops, and handles those that tainted values decide.

Control flow is *pure* if it only computes its results. A tainted condition then taints those, as
that of a select does, so an iterative function may run on an edge block's padding. In any other
control flow it is an error.
"""

from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import propagation

Control = ops.If | ops.For | ops.While

# A float that one more iteration moves by less than this fraction of itself has converged.
_TOLERANCE = 1e-4


def is_pure(op: Control) -> bool:
  walk = list(op.walk())
  own = {inner.result for inner in walk if isinstance(inner, ops.Alloc)}
  acts = (o.has_side_effect and not isinstance(o, (ops.While, ops.Probe)) for o in walk)
  return not any(acts) and memory.written_roots(walk) <= own


def conditions(op: Control) -> Values:
  """The scalars that decide which regions run, and how often."""
  if isinstance(op, ops.While):
    return op.test.yields
  return [op.condition] if isinstance(op, ops.If) else [op.start, op.stop]


def carried_values(op: Control) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
  """For each result: the values that it may be, and all that stand for it, itself first."""
  count = len(op.results)
  yielding = (op.body,) if isinstance(op, ops.While) else op.regions
  for i, result in enumerate(op.results):
    sources, targets = [region.yields[i] for region in yielding], [result]
    if not isinstance(op, ops.If):
      sources.append(op.inits[i])
      targets += [region.args[i - count] for region in op.regions]
    yield sources, targets


class Carries:
  """Makes `op` carry shadows after its own values. It is made just before `op` is visited."""

  def __init__(
    self, b: Builder, op: Control, shadows: propagation.Shadows, tainted: set[ir.Value], pure: bool
  ) -> None:
    self._op, self._shadows = op, shadows
    self._carried = [i for i, x in enumerate(op.results) if x in tainted]
    groups = list(carried_values(op))
    for i in self._carried:
      result, *args = groups[i][1]
      type = ir.Tile(result.shape, shadows.dtype(result))
      shadows[result] = shadow = ir.Value(type, op)
      op.results = [*op.results, shadow]
      for region, arg in zip(op.regions, args):
        shadows[arg] = shadow = ir.Value(type)
        region.args.append(shadow)
      if not isinstance(op, ops.If):
        op.inits = [*op.inits, shadows.passed_to(b, op.inits[i], result)]

    self._cause: propagation.Shadow = None  # The shadow of a pure branch's or count's condition.
    self._last_cause: ir.Value | None = None  # Holds that of a pure `while`'s latest test.
    if pure and isinstance(op, ops.While):
      if op.test.yields[0] in tainted:
        self._last_cause = b.spill(b.const(0, dtypes.U8))
    elif pure:
      self._cause = shadows.joined(b, conditions(op))
      if self._cause and isinstance(op, ops.For):  # A bound that is garbage may be huge.
        op.stop = b.select(b.apply("ne", self._cause, 0), op.start, op.stop)

  def finish(self, b: Builder) -> None:
    """Once the regions have been visited. `b` appends after the operation."""
    op, shadows = self._op, self._shadows
    for region in (op.body,) if isinstance(op, ops.While) else op.regions:
      end = Builder(region, op.loc)
      region.yields += [
        shadows.passed_to(end, region.yields[i], op.results[i]) for i in self._carried
      ]
    if self._last_cause and isinstance(op, ops.While):
      self._stop_at_tainted_test(op, self._last_cause)
    for result in (op.results[i] for i in self._carried):
      shadows[result] = propagation.overridden(b, self._cause, shadows.passed_to(b, result, result))

  def _stop_at_tainted_test(self, op: ops.While, last_cause: ir.Value) -> None:
    """Garbage decides whether the loop goes on, and may never end it. So it ends there, after one
    trial iteration that only taints the elements which it would change."""
    b = Builder(op.test, op.loc)
    (condition,), cause = op.test.yields, self._shadows.joined(b, op.test.yields)
    assert cause is not None
    tried = b.apply("ne", b.load(last_cause), 0)
    b.store(last_cause, cause)
    goes_on = b.apply("or", condition, b.apply("ne", cause, 0))
    op.test.yields = [b.all([b.apply("not", tried), goes_on])]

    b, args, yields = Builder(op.body, op.loc), op.body.args, op.body.yields
    cause = b.load(last_cause)
    is_trial = b.apply("ne", cause, 0)
    for at, i in enumerate(self._carried, len(yields) - len(self._carried)):
      changes = b.select(_differ(b, args[i], yields[i]), cause, 0)
      either = propagation.join(b, [changes, args[at], yields[at]])
      trial = propagation.or_clean(b, either, args[at].shape, args[at].dtype)
      yields[i] = b.select(is_trial, args[i], yields[i])
      yields[at] = b.select(is_trial, trial, yields[at])


def _differ(b: Builder, old: ir.Value, new: ir.Value) -> ir.Value:
  if not old.dtype.is_float:
    return b.apply("ne", old, new)
  old, new = (b.convert(x, dtypes.F64 if x.dtype.bits == 64 else dtypes.F32) for x in (old, new))
  step, size = (
    b.apply("abs", b.sub(new, old)),
    b.apply("min", *(b.apply("abs", x) for x in (old, new))),
  )
  one_is_nan = b.apply("ne", b.apply("ne", old, old), b.apply("ne", new, new))
  return b.apply("or", b.apply("gt", step, b.mul(size, _TOLERANCE)), one_is_nan)
