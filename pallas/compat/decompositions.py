"""JAX's own definitions of primitives by simpler ones, each a function of JAX arrays."""

import inspect
from collections.abc import Callable
from typing import Any

from jax._src.interpreters import mlir

from smalti.pallas.compat import probe

_LAX, _SPECIAL, _PRNG = "jax._src.lax.lax", "jax._src.lax.special", "jax._src.random.prng"
_RANDOM = "jax._src.random.core"


def _unary(*names: str) -> Callable[[Any], Any]:
  return lambda x: probe.require(*names)(x)


erf_inv = _unary(f"{_SPECIAL}:erf_inv_impl", "jax._src.pallas.utils:erf_inv_lowering_helper")
digamma = _unary(f"{_SPECIAL}:digamma_impl")
bessel_i0e = _unary(f"{_SPECIAL}:bessel_i0e_impl")
bessel_i1e = _unary(f"{_SPECIAL}:bessel_i1e_impl")
# These four iterate, and take the type that they compute in as `dtype`.
igamma = probe.function(f"{_SPECIAL}:igamma_impl")
igammac = probe.function(f"{_SPECIAL}:igammac_impl")
igamma_grad_a = probe.function(f"{_SPECIAL}:igamma_grad_a_impl")
regularized_incomplete_beta = probe.function(f"{_SPECIAL}:regularized_incomplete_beta_impl")

einshape = probe.function("jax._src.pallas.einshape:_einshape")
ragged_dot_general = probe.function(f"{_LAX}:_ragged_dot_general_impl")
dot_algorithm_types = probe.function(f"{_LAX}:get_algorithm_compute_types")

random_gamma = probe.function(f"{_RANDOM}:_gamma_impl_local", f"{_RANDOM}:_gamma_impl")
random_poisson = probe.function(f"{_RANDOM}:_poisson_impl_local")
raw_bits = probe.function(f"{_PRNG}:_call_impl_raw_bits")


def random_bits(impl: Any, key: Any, bit_width: int, shape: Any, num_streams: int) -> Any:
  """Before 0.12.1 there is one stream, and the primitive has one result."""
  if draw := probe.find(f"{_PRNG}:_call_impl_random_bits"):
    return draw(impl, key, bit_width, shape, num_streams)
  return impl.random_bits(key, bit_width, shape)


def lowered_as(primitive: Any) -> Callable[..., Any]:
  """The function of a primitive whose portable lowering is `lower_fun` of that function."""
  rule = mlir._lowerings[primitive].rule
  function = inspect.isfunction(rule) and inspect.getclosurevars(rule).nonlocals.get("fun")
  if not function:
    raise probe.Absent("this release of JAX does not define it by simpler primitives")
  return function


def computed_by(primitive: Any) -> Callable[..., Any]:
  """The function of a primitive whose lowering is a partial application to that function."""
  return mlir._lowerings[primitive].rule.args[0]  # type: ignore[attr-defined]
