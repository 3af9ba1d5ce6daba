"""Random bits, equal to one device's: each shard hashes the counters of its own elements."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.rules.rule import (
  Expansion,
  Operation,
  Rule,
  Site,
  dims_of,
  factors_of,
  register,
  replicated,
)


@register("random_bits", "raw_bits", "random_split")
def _generate(op: Operation) -> Expansion:
  """The generator's own definition: counters, then an elementwise hash."""
  impl = jax_internals.key_impl(op.operands[0].dtype)
  params = {name: value for name, value in op.params.items() if name != "out_sharding"}

  def generate(keys: jax.Array) -> Any:
    function = getattr(jax_internals, op.name)
    result = function(impl, jax.random.key_data(keys), keys.ndim, **params)
    if op.name == "random_split":
      return jax_internals.wrap_keys(result, impl=impl)
    return result

  return Expansion(generate)


# A generator's functions are written for one key, and vmapped. That need not make them elementwise:
# `unsafe_rbg` draws for a whole batch from its first key.


@register("random_seed")
def _seed(op: Operation) -> Expansion:
  impl = op.params["impl"]
  return Expansion(
    lambda seeds: jax_internals.wrap_keys(jax_internals.random_seed(seeds, impl=impl), impl=impl)
  )


@register("random_fold_in")
def _fold_in(op: Operation) -> Expansion:
  impl = jax_internals.key_impl(op.operands[0].dtype)

  def fold_in(keys: jax.Array, messages: jax.Array) -> Any:
    data = jax_internals.random_fold_in(impl, jax.random.key_data(keys), messages, keys.shape)
    return jax_internals.wrap_keys(data, impl=impl)

  return Expansion(fold_in)


@register("rng_bit_generator")
def _xla_generator(op: Operation) -> Rule:
  return replicated(op, "XLA's generator, which `rbg` keys use, cannot draw a part of its bits")


@register("iota_2x32_shape")
def _counters(op: Operation) -> Rule:
  """Each element's row-major index, as its high and low 32 bits."""
  shape = op.results[0].shape

  def lower(site: Site) -> list[Any]:
    local = site.shapes[0]
    high = low = jnp.zeros(local, np.uint32)
    for d, split in enumerate(site.splits):
      at = elements.positions(local, d, split.start()).astype(np.uint32)
      stride_high, stride_low = map(np.uint32, divmod(math.prod(shape[d + 1 :]), 2**32))
      term = at * stride_low
      low += term
      if math.prod(shape) > 2**32:
        high += at * stride_high + lax.mulhi(at, stride_low) + (low < term).astype(np.uint32)
    return [high, low]

  return Rule(factors_of(shape), [dims_of(len(shape))] * 2, lower)
