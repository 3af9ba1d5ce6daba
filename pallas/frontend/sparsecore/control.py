"""Rules for `parallel_loop`, and for printing a ref, which only a SparseCore does."""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.pallas.compat import operands, sparsecore
from smalti.pallas.frontend import arguments
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import transforms
from smalti.pallas.frontend.rules import debugging
from smalti.pallas.frontend.sparsecore.members import DIALECT


@rule("parallel_loop", ignores="unroll")
def _parallel_loop(ctx: Context, *leaves: Lowered, tree: Any, jaxpr: Any) -> Sequence[ir.Value]:
  """Its steps run in order, and the sanitizer checks that no other order could be told from it."""
  b, loop = ctx.b, sparsecore.ParallelLoop.of(tree, leaves)
  arguments.require_scalars(b, lower=loop.lower, upper=loop.upper, step=loop.step)
  lower, upper, step = map(b.index, (loop.lower, loop.upper, loop.step))
  b.check(b.apply("gt", step, 0), "the step {} of a `parallel_loop` is not positive", [step])
  step = b.apply("max", step, 1)
  span = b.apply("max", b.sub(upper, lower), 0)
  trips = b.apply("div", b.add(span, b.sub(step, 1)), step)

  def body(trip: ir.Value, *carried: ir.Value) -> Sequence[ir.Value]:
    index = b.convert(b.add(lower, b.mul(trip, step)), dtypes.I32)
    return ctx.lower(jaxpr, *loop.consts, index, *carried)

  results = b.for_(0, trips, loop.carry, body)
  made = b.region.ops[-1]
  assert isinstance(made, ops.For)
  made.declared_parallel = True
  return results


@rule("debug_print", dialect=DIALECT, ignores="logging_record np_printoptions ordered partitioned")
def _debug_print(
  ctx: Context, *leaves: Lowered, fmt: str, in_tree: Any, static_args: Any, has_placeholders: bool
) -> list[Any]:
  args, kwargs = operands.of_debug_print(in_tree, leaves, static_args)
  shown = [ctx.window(x, ()).load(ctx.b) if transforms.is_ref(x) else x for x in args]
  debugging.print_line(ctx, fmt, shown, kwargs, has_placeholders)
  return []
