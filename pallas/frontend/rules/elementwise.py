"""Rules for elementwise primitives."""

import operator
from collections.abc import Callable

import jax
from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir import elementwise
from smalti.pallas.compat import decompositions
from smalti.pallas.frontend.lowering import Context, rule, traced
from smalti.pallas.frontend.rules import composites

# From the IR's name for an op to the primitives that mean it, where they differ.
_PRIMITIVES = {
  "add": ("add", "add_any"),
  "convert": ("convert_element_type",),
  "fma": ("fma", "fmuladd"),
  "popcount": ("population_count",),
  "shl": ("shift_left",),
  "shr_arith": ("shift_right_arithmetic",),
  "shr_logical": ("shift_right_logical",),
  **dict.fromkeys(("bitcast", "round_away", "round_even", "select"), ()),
}
_TOTAL = [op for op, signature in elementwise.OPS.items() if signature.is_total]
_NATIVE = {name: op for op in _TOTAL for name in _PRIMITIVES.get(op, (op,))}


@rule(*_NATIVE, ignores="accuracy new_dtype out_dtype sharding weak_type")
def _native(ctx: Context, *xs: ir.Value) -> ir.Value:
  op = _NATIVE[ctx.eqn.primitive.name]
  if elementwise.OPS[op].form == "uniform":  # `mul` may widen, and `pow` takes integer exponents.
    xs = tuple(ctx.b.convert(x, ctx.out.dtype) for x in xs)
  result = ctx.b.apply(op, *xs, dtype=ctx.out.dtype)
  words = range(len(ctx.out.shape), result.rank)  # Keys are equal if all their words are.
  return ctx.b.reduce("and" if op == "eq" else "or", result, words) if words else result


@rule("round")
def _round(ctx: Context, x: ir.Value, *, rounding_method: lax.RoundingMethod) -> ir.Value:
  to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
  return ctx.b.apply("round_even" if to_even else "round_away", x)


@rule("select_n")
def _select_n(ctx: Context, which: ir.Value, *cases: ir.Value) -> ir.Value:
  result = cases[0]
  if 0 < which.rank < result.rank:  # The words of a key, or the parts of a complex number.
    which = ctx.b.broadcast(which, result.shape, range(which.rank))
  for i, case in enumerate(cases[1:], 1):
    chosen = which if which.dtype.kind == "bool" else ctx.b.apply("ge", which, i)
    result = ctx.b.select(chosen, case, result)
  return result


@rule("clamp")
def _clamp(ctx: Context, low: ir.Value, x: ir.Value, high: ir.Value) -> ir.Value:
  return ctx.b.clamp(x, low, high)


@rule("square")
def _square(ctx: Context, x: ir.Value) -> ir.Value:
  return ctx.b.mul(x, x)


@rule("one_minus_square")
def _one_minus_square(ctx: Context, x: ir.Value) -> ir.Value:
  return ctx.b.mul(ctx.b.add(x, 1), ctx.b.sub(1, x))


@rule("reciprocal", ignores="approx full_range")
def _reciprocal(ctx: Context, x: ir.Value) -> ir.Value:
  """Exact even where an approximation is allowed, since each chip has its own."""
  return ctx.b.apply("div", 1, x)


@rule("polynomial", ignores="unroll")
def _polynomial(ctx: Context, x: ir.Value, *coefficients: ir.Value) -> ir.Value:
  b, total = ctx.b, coefficients[-1]
  for term in reversed(coefficients[:-1]):
    total = b.apply("fma", total, x, term) if x.dtype.is_float else b.add(b.mul(total, x), term)
  return b.broadcast(total, ctx.out.shape)


def _in_total_order(compare: Callable[..., jax.Array]) -> composites.Function:
  return lambda *xs: compare(*map(composites.total_order_key, xs))


def _decomposed_by_jax(function: composites.Function) -> composites.Function:
  """One of JAX's iterative special functions, which want the type that they compute in."""
  return composites.at_least_f32(lambda *xs: function(*xs, dtype=xs[0].dtype))


_COMPOSITE: dict[str, composites.Function] = {
  "integer_pow": composites.integer_pow,
  "nextafter": composites.nextafter,
  "reduce_precision": composites.reduce_precision,
  "eq_to": _in_total_order(operator.eq),
  "le_to": _in_total_order(operator.le),
  "lt_to": _in_total_order(operator.lt),
  "asin": composites.asin,
  "acos": composites.acos,
  "atan": composites.atan,
  "sinh": composites.sinh,
  "cosh": composites.cosh,
  "asinh": composites.asinh,
  "acosh": composites.acosh,
  "atanh": composites.atanh,
  "zeta": composites.zeta,
  "polygamma": composites.polygamma,
  # JAX defines these by simpler primitives itself, so random normals come out as JAX's do.
  "erf_inv": decompositions.erf_inv,
  "digamma": composites.at_least_f32(decompositions.digamma),
  "bessel_i0e": decompositions.bessel_i0e,
  "bessel_i1e": decompositions.bessel_i1e,
  "igamma": _decomposed_by_jax(decompositions.igamma),
  "igammac": _decomposed_by_jax(decompositions.igammac),
  "igamma_grad_a": _decomposed_by_jax(decompositions.igamma_grad_a),
  "regularized_incomplete_beta": _decomposed_by_jax(decompositions.regularized_incomplete_beta),
}

for _name, _function in _COMPOSITE.items():
  traced(_name)(_function)
