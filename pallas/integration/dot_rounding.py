"""Under `strict`, rounds the products outside kernels as XLA does on the chip.

A test's reference is computed there, and on the chip it is no more exact than the kernel. Under
any virtual chip, a product that names bf16 gets it, and a GPU's algorithms that the CPU lacks are
accepted, since libraries choose by the device.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from smalti.pallas.compat import patches
from smalti.pallas.frontend import precision
from smalti.pallas.integration import settings, virtual_chip

_EXACT = lax.Precision.HIGHEST, lax.Precision.HIGHEST
# A TPU has no f16 arithmetic, and takes such operands for f32.
_ROUNDED_TYPES = {"tpu": ("float32", "complex64", "float16"), "gpu": ("float32", "complex64")}
_ONLY_ON_A_GPU = r"TF32_.*|ANY_F8_.*|BF16_BF16_(BF16|F32_X9)"


def install() -> None:
  patches.PRODUCT_LOWERING.apply(lambda place, rule: functools.partial(_lower, place.key, rule))


def _lower(
  primitive: Any, jax_rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Sequence[Any]:
  current = settings.current()
  if current is None or current.chip is None or virtual_chip.is_for_host(ctx):
    return jax_rule(ctx, *operands, **params)
  algorithm = params["precision"]
  rounds = current.strict or algorithm is lax.DotAlgorithmPreset.BF16_BF16_F32
  if rounds and _takes_matrix_units(primitive, ctx, params):
    how = precision.rounding(current.chip.platform, algorithm)
    types = _ROUNDED_TYPES[current.chip.platform]
    if how and any(aval.dtype.name in types for aval in ctx.avals_in):
      exact = functools.partial(primitive.bind, **{**params, "precision": _EXACT})
      product = functools.partial(_product, exact, how)
      return mlir.lower_fun(product, multiple_results=False)(ctx, *operands)
  if current.chip.platform == "gpu" and isinstance(algorithm, lax.DotAlgorithmPreset):
    if re.fullmatch(_ONLY_ON_A_GPU, algorithm.name):
      params["precision"] = _EXACT
  return jax_rule(ctx, *operands, **params)


def _takes_matrix_units(primitive: Any, ctx: Any, params: Mapping[str, Any]) -> bool:
  """XLA makes plain multiplies of an outer product, and of an inner product of two vectors."""
  if primitive is not lax.dot_general_p:
    return True
  (summed, _), (batch, _) = params["dimension_numbers"]
  depth, batches = (math.prod(ctx.avals_in[0].shape[d] for d in dims) for dims in (summed, batch))
  return depth != 1 and ctx.avals_out[0].size != batches  # Symbolic sizes may have no order.


def _product(
  exact: Callable[..., jax.Array], how: precision.Rounding, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
  def rounded(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
      return lax.complex(rounded(x.real), rounded(x.imag))
    if not jnp.issubdtype(x.dtype, jnp.floating) or jnp.finfo(x.dtype).nmant <= how.mantissa_bits:
      return x
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, how.mantissa_bits)

  def rest(x: jax.Array, part: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(part), x - part, 0)

  return functools.reduce(lax.add, (exact(*pair) for pair in how.factors(lhs, rhs, rounded, rest)))
