"""Rules for the top k as JAX's TPU lowering finds them, which is not by sorting."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.mosaic import ir
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.tpu.values import rule

_LANES = 128

Found = tuple[jax.Array, jax.Array]  # Values, and where they lay along the last axis.


def _take_maxima(x: jax.Array, places: jax.Array, k: int) -> Found:
  """Takes the maximum and puts -inf in its place, `k` times.

  Once only -inf is left, a place may be taken again.
  """
  columns = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)

  def take(rest: jax.Array, _: None) -> tuple[jax.Array, Found]:
    taken = columns == lax.argmax(rest, x.ndim - 1, np.dtype(np.int32))[..., None]
    return jnp.where(taken, -np.inf, rest), (rest.max(-1), jnp.where(taken, places, 0).max(-1))

  values, found = lax.scan(take, x, length=k)[1]
  return jnp.moveaxis(values, 0, -1), jnp.moveaxis(found, 0, -1)


def _best_of_each_bin(x: jax.Array, bins: int) -> Found:
  """Element i falls in bin i % `bins`, and only the first maximum of a bin goes on."""
  *rows, n = x.shape
  x = jnp.pad(x, [*[(0, 0)] * len(rows), (0, -n % bins)], constant_values=-np.inf)
  layers = jnp.moveaxis(x.reshape(*rows, -1, bins), -2, 0)
  places = lax.iota(np.int32, x.shape[-1]).reshape(-1, bins)

  def keep_better(best: Found, layer: Found) -> tuple[Found, None]:
    wins = layer[0] > best[0]
    return (jnp.where(wins, layer[0], best[0]), jnp.where(wins, layer[1], best[1])), None

  first = layers[0], jnp.broadcast_to(places[0], layers.shape[1:])
  return lax.scan(keep_better, first, (layers[1:], places[1:]))[0]


def _top_k(x: jax.Array, *, k: int, axis: int, bins: int) -> Found:
  values, places = _take_maxima(*_best_of_each_bin(jnp.moveaxis(x, axis, -1), bins), k)
  return jnp.moveaxis(values, -1, axis), jnp.moveaxis(places, -1, axis)


def _chip_takes(ctx: Context) -> bool:
  return ctx.in_avals[0].dtype in (jnp.float32, jnp.bfloat16) and 0 not in ctx.out.shape


@rule("top_k")
def _exact(
  ctx: Context, x: ir.Value, *, k: int, axis: int, is_stable: bool = True
) -> Sequence[ir.Value]:
  if is_stable or not _chip_takes(ctx):
    return ctx.lower_commonly(x)
  return ctx.trace(functools.partial(_top_k, k=k, axis=axis, bins=x.shape[axis]), x)


@rule("approx_top_k", ignores="reduction_input_size_override")
def _approximate(
  ctx: Context,
  x: ir.Value,
  *,
  k: int,
  reduction_dimension: int,
  recall_target: float,
  is_max_k: bool,
  aggregate_to_topk: bool,
) -> Sequence[ir.Value]:
  """Two of the top k that share a bin cost one of them. There are enough bins for the recall."""
  if not (is_max_k and aggregate_to_topk and _chip_takes(ctx)):
    return ctx.lower_commonly(x)
  axis = reduction_dimension % x.rank
  n = x.shape[axis]
  bins = 1 if k == 1 else n if recall_target >= 1 else math.ceil((k - 1) / (1 - recall_target))
  if axis == x.rank - 1:
    bins += -bins % _LANES
  return ctx.trace(functools.partial(_top_k, k=k, axis=axis, bins=min(bins, n)), x)
