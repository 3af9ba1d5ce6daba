"""Rules for the operations that JAX's interpreters compute in a way of their own."""

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.semantics import Target


@rule("reciprocal", dialect=Target.HLO_INTERPRETER, ignores="full_range")
@rule("reciprocal", dialect=Target.TPU_INTERPRETER, ignores="full_range")
@rule("reciprocal", dialect=Target.GPU_INTERPRETER, ignores="full_range")
def _reciprocal(ctx: Context, x: ir.Value, *, approx: bool) -> ir.Value:
  """The approximation is the reciprocal of the nearest bf16."""
  b = ctx.b
  return ctx.lower_commonly(b.convert(b.convert(x, dtypes.BF16), x.dtype) if approx else x)


@rule("prng_random_bits", dialect=Target.TPU_INTERPRETER, ignores="shape")
def _random_bits(ctx: Context) -> ir.Value:
  """That interpreter has no generator."""
  return ctx.b.const(0, ctx.out.dtype, ctx.out.shape)
