"""Rules that make refs inside a kernel, and hints of memory and time that a CPU ignores."""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.pallas.frontend import names, refs
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.scratch import allocate
from smalti.pallas.frontend.semantics import Target


@rule("empty", "empty2", ignores="shape dtype out_sharding memory_space")
def _empty(ctx: Context) -> ir.Value:
  """JAX's interpreters leave it to XLA, which gives zeros."""
  fill = ir.Fill.POISON if ctx.semantics.on_chip else ir.Fill.ZERO
  return ctx.b.const(fill.of(ctx.out.dtype), ctx.out.dtype, ctx.out.shape)


@rule("empty_ref", ignores="ty memory_space pin")
def _empty_ref(ctx: Context) -> refs.Ref:
  ref = allocate(ctx.b, ctx.out_avals[0], f"the ref of line {ctx.b.loc.line}")
  if ctx.semantics.target is Target.HLO_INTERPRETER and isinstance(ref, refs.Strided):
    if alloc := ref.value.made_by(ops.Alloc):  # It starts as a `lax.empty` there.
      alloc.fill = ir.Fill.ZERO
  return ref


@rule("new_ref", ignores="kind memory_space pin")
def _new_ref(ctx: Context, x: ir.Value) -> refs.Ref:
  ref = _empty_ref(ctx)
  ref.store(ctx.b, x)
  return ref


@rule("freeze")
def _freeze(ctx: Context, ref: refs.Ref) -> ir.Value:
  return ref.load(ctx.b)


@rule("run_state", ignores="which_linear is_initialized")
def _run_state(ctx: Context, *args: Lowered, jaxpr: Any) -> Sequence[Lowered]:
  """Arrays become refs while `jaxpr` runs. Refs pass through. JAX wants each initialized."""
  b, states = ctx.b, []
  for arg, var, name in zip(args, jaxpr.invars, names.of_refs(jaxpr), strict=True):
    states.append(arg if isinstance(arg, refs.Ref) else allocate(b, var.aval, name))
    if isinstance(arg, ir.Value):
      states[-1].store(b, arg)
  ctx.lower(jaxpr, *states)
  return [state if state is arg else state.load(b) for state, arg in zip(states, args)]


@rule("with_memory_space_constraint", ignores="memory_space")
def _same_array(ctx: Context, x: ir.Value) -> ir.Value:
  return x


@rule("free_ref", "add_dependency", "delay", "request_p_state", ignores="p_state")
def _nothing(ctx: Context, *_: Lowered) -> list[Any]:
  return []
