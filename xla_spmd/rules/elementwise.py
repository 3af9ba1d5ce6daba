"""Ops that treat each element, or each matrix of a batch, on its own."""

from smalti.xla_spmd.planner._planner import Fill, Padding
from smalti.xla_spmd.rules.rule import Dim, Operation, Rule, factors_of, register

_KEEP_ZERO = """
  abs add add_any and asin asinh atan atanh conj convert_element_type expm1 imag log1p max min
  mul neg or real reduce_precision sign sin sinh sqrt square sub tan tanh xor
""".split()

_OTHERS = """
  acos acosh acospi asinpi atan2 atan2pi atanpi bessel_i0e bessel_i1e cbrt ceil clamp clz complex
  cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 floor fma fmuladd ge gt
  integer_pow is_finite le le_to lgamma log log2 log2p1 logistic lt lt_to mulhi ne nextafter not
  one_minus_square philox2x32 philox4x32 polygamma polynomial population_count pow random_clone
  reciprocal rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sinpi
  tanpi threefry2x32 threefry4x32 xla_metadata_value zeta
""".split()

# These loop until every element converges, so the padding must not be left to chance.
_ITERATIVE = "igamma igamma_grad_a igammac regularized_incomplete_beta".split()


@register(*_KEEP_ZERO, *_OTHERS, *_ITERATIVE)
def _elementwise(op: Operation) -> Rule:
  shape = op.results[0].shape
  fill = Fill.ONE if op.name in _ITERATIVE else Fill.ANY
  tensors = [
    [Dim(d, fill=fill) if size == shape[d] else None for d, size in enumerate(aval.shape)]
    for aval in (*op.operands, *op.results)
  ]
  padding = Padding.KEEPS_ZERO if op.name in _KEEP_ZERO else Padding.SCRAMBLES
  return Rule(factors_of(shape), tensors, padding=padding)


def _batched(op: Operation, rank: int, fill: Fill = Fill.ANY, limits: str = "") -> Rule:
  """The first `rank` dimensions of every tensor are a batch."""
  tensors = [
    [Dim(d, fill=fill) if d < rank else None for d in range(aval.ndim)]
    for aval in (*op.operands, *op.results)
  ]
  return Rule(factors_of(op.operands[0].shape[:rank]), tensors, limits=limits)


@register("bitcast_convert_type", "random_wrap", "random_unwrap", "to_edtype", "from_edtype")
def _reinterpret(op: Operation) -> Rule:
  return _batched(op, min(op.operands[0].ndim, op.results[0].ndim))


@register(
  *"""
  cholesky eig eigh geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation ormqr
  qr schur svd triangular_solve tridiagonal tridiagonal_solve
  """.split()
)
def _linear_algebra(op: Operation) -> Rule:
  on_vectors = op.name in ("lu_pivots_to_permutation", "tridiagonal_solve")
  rank = op.operands[0].ndim - (1 if on_vectors else 2)
  # A solver may fail, or never converge, on whatever the padding holds.
  return _batched(op, rank, Fill.ZERO, limits="only its batch dimensions can be split")
