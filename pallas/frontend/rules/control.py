"""Rules for calls, branches, loops, and the kernel's place in its grid."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from smalti.jaxlib_ext.jaxprs import calls
from smalti.mosaic import ir
from smalti.mosaic.ir import intervals
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.lowering import Context, Lowered, rule

# What calls hold for JAX's transformations, and for XLA's placement and naming of them.
_OF_CALLS = """
  name inline keep_unused donated_invars in_shardings out_shardings in_layouts out_layouts ctx_mesh
  compiler_options_kvs xla_metadata ad_metadata attributes version differentiated policy prevent_cse
  num_consts symbolic_zeros jvp_jaxpr_fun fwd_jaxpr_thunk bwd out_trees rule in_tree out_tree
"""

_MAX_UNROLLED = 32


@rule(*calls.PRIMITIVES, takes=" ".join(calls.BODY_PARAMETERS), ignores=_OF_CALLS)
def _call(ctx: Context, *args: Lowered, **params: Any) -> Sequence[Lowered]:
  return ctx.lower(calls.body(params), *args)


@rule(
  "stage",
  "stop_gradient",
  "copy",
  "reshard",
  "sharding_constraint",
  "name",
  ignores="name sharding layout context_mesh dst_sharding concrete_mesh reduction_order",
)
def _identity(ctx: Context, x: Lowered) -> Lowered:
  return x


@rule("optimization_barrier", "pvary", "device_put", ignores="axes devices srcs copy_semantics")
def _identities(ctx: Context, *xs: Lowered) -> Any:
  return xs if ctx.eqn.primitive.multiple_results else xs[0]


@rule("program_id", "num_programs")
def _grid_query(ctx: Context, *, axis: int) -> ir.Value:
  answers = ctx.program_ids if ctx.eqn.primitive.name == "program_id" else ctx.num_programs
  if not 0 <= axis < len(answers):
    raise ValueError(f"{ctx.b.loc} asks for axis {axis} of a grid that has {len(answers)}.")
  return answers[axis]


@rule("cond", ignores="branches_platforms")
def _cond(
  ctx: Context, index: ir.Value, *args: Lowered, branches: Sequence[Any]
) -> Sequence[ir.Value]:
  def among(low: int, high: int) -> Sequence[ir.Value]:
    if low == high:
      return ctx.lower(branches[low], *args)
    middle = (low + high + 1) // 2
    upper = ctx.b.apply("ne", index, 0) if len(branches) == 2 else ctx.b.apply("ge", index, middle)
    return ctx.b.if_(upper, lambda: among(middle, high), lambda: among(low, middle - 1))

  return among(0, len(branches) - 1)


def _carried(values: Sequence[Lowered]) -> list[ir.Value]:
  tiles = [v for v in values if isinstance(v, ir.Value)]
  if len(tiles) < len(values):
    raise avals.Unsupported("a loop cannot carry a ref; close over it instead")
  return tiles


@rule("while")
def _while(
  ctx: Context,
  *args: Lowered,
  cond_jaxpr: Any,
  cond_nconsts: int,
  body_jaxpr: Any,
  body_nconsts: int,
) -> Sequence[ir.Value]:
  b, first = ctx.b, cond_nconsts + body_nconsts
  inits = _carried(args[first:])
  counters = _counter_bounds(cond_jaxpr, args[:cond_nconsts], body_jaxpr, inits)

  def test(*carried: ir.Value) -> ir.Value:
    return ctx.lower(cond_jaxpr, *args[:cond_nconsts], *carried)[0]

  def body(*carried: ir.Value) -> Sequence[ir.Value]:
    for i, bounds in counters.items():
      carried[i].bounds = bounds
    updated = ctx.lower(body_jaxpr, *args[cond_nconsts:first], *carried)
    if not cond_jaxpr.out_avals[0].shape:
      return updated
    active = test(*carried)  # Under vmap, each element of a batch stops in its own time.
    spread = [b.broadcast(active, old.shape, range(active.rank)) for old in carried]
    return [b.select(*operands) for operands in zip(spread, updated, carried)]

  def any_active(*carried: ir.Value) -> list[ir.Value]:
    active = test(*carried)
    return [b.reduce("or", active, range(active.rank))]

  return b.while_(inits, any_active, body)


def _counter_bounds(
  test: Any, constants: Sequence[Lowered], body: Any, inits: Sequence[ir.Value]
) -> dict[int, tuple[int, int]]:
  """The interval in the body of a carried integer that counts up to a limit, as `fori_loop`'s."""
  if [eqn.primitive.name for eqn in test.eqns] != ["lt"] or test.outvars != test.eqns[0].outvars:
    return {}
  first, (counter, limit) = len(body.invars) - len(inits), test.eqns[0].invars
  carried = test.invars[len(constants) :]
  fixed: dict[Any, Any] = dict(zip(test.invars, constants))
  for var, init, before, after in zip(carried, inits, body.invars[first:], body.outvars):
    if before is after:
      fixed[var] = init
  for i, step in _increments(body, first, len(inits)).items():
    if carried[i] is counter and (isinstance(limit, Literal) or limit in fixed):
      end = int(limit.val) if isinstance(limit, Literal) else intervals.of(fixed[limit])[1]
      start = intervals.of(inits[i])[0]
      if 0 < step and start < end and end - 1 + step <= inits[i].dtype.limits[1]:
        return {i: (start, end - 1)}
  return {}


def _increments(jaxpr: Any, first: int, count: int) -> dict[int, int]:
  """For each carried integer that only ever has a constant added, that constant."""
  sums = {eqn.outvars[0]: eqn.invars for eqn in jaxpr.eqns if eqn.primitive.name == "add"}
  increments = {}
  for i, (before, after) in enumerate(zip(jaxpr.invars[first : first + count], jaxpr.outvars)):
    if not isinstance(after, Literal) and after in sums:
      (x, y), type = sums[after], avals.tile_type(before.aval)
      if x is before and isinstance(y, Literal) and type.dtype.is_integer:
        increments[i] = int(y.val)
  return {i: step for i, step in increments.items() if not jaxpr.outvars[i].aval.shape}


@rule("scan")
def _scan(
  ctx: Context,
  *args: Any,
  jaxpr: Any,
  length: int,
  reverse: bool,
  num_consts: int,
  num_carry: int,
  unroll: int,
) -> Sequence[ir.Value]:
  b, first, count = ctx.b, num_consts, num_carry
  consts, inits, xs = args[:first], _carried(args[first : first + count]), args[first + count :]
  # Counters are computed from the loop's index and not carried, so that their bounds are known.
  counters = _increments(jaxpr, first, count)
  stacks = [b.alloc(t.shape, t.dtype) for t in map(avals.tile_type, ctx.out_avals[count:])]

  def with_counters(trips: ir.Value, carried: Sequence[ir.Value]) -> list[ir.Value]:
    rest = iter(carried)
    return [
      b.add(init, b.mul(b.convert(trips, init.dtype), counters[i])) if i in counters else next(rest)
      for i, init in enumerate(inits)
    ]

  def body(trip: ir.Value, *carried: ir.Value) -> list[ir.Value]:
    at = b.sub(length - 1, trip) if reverse else trip
    rows = [b.at(x, at) if isinstance(x, ir.Value) else x.index(b, [at]) for x in xs]
    results = ctx.lower(jaxpr, *consts, *with_counters(trip, carried), *rows)
    for stack, row in zip(stacks, results[count:], strict=True):
      b.store(b.at(stack, at), row)
    return [v for i, v in enumerate(results[:count]) if i not in counters]

  finals: Sequence[ir.Value] = [v for i, v in enumerate(inits) if i not in counters]
  # A chip overlaps the iterations of a loop that it unrolls. Here unrolling would only cost time.
  is_unrolled = ctx.semantics.for_time and not 0 < unroll < length and length <= _MAX_UNROLLED
  if length < 2 or is_unrolled:
    for trip in range(length):
      finals = body(b.index(trip), *finals)
  else:
    finals = b.for_(0, length, finals, body)
  return [*with_counters(b.index(length), finals), *map(b.load, stacks)]
