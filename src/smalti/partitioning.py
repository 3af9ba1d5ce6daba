"""Puts `smalti.partition` together: the partitioner, with the kernel compiler's proofs.

Uneven arrays are handed out from here too, since their operations need the partitioner.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from jax.sharding import AbstractMesh, Mesh

from smalti.jaxlib_ext.arrays import creation, uneven
from smalti.jaxlib_ext.jaxprs import grids
from smalti.xla_spmd import api

UnevenArray = uneven.UnevenArray
device_put = creation.device_put
make_array_from_callback = creation.make_array_from_callback
make_array_from_single_device_arrays = creation.make_array_from_single_device_arrays


def analyze_kernel(
  primitive: str,
  in_avals: Sequence[Any],
  out_avals: Sequence[Any],
  params: Mapping[str, Any],
  platform: str,
) -> grids.GridFacts:
  """Loads the compiler on first use, which a program with no kernels is spared."""
  from smalti.pallas.integration import grid_facts

  return grid_facts.analyze(primitive, in_avals, out_avals, params, platform)


@overload
def partition(fn: Callable[..., Any], **options: Any) -> api.Partitioned: ...
@overload
def partition(**options: Any) -> Callable[[Callable[..., Any]], api.Partitioned]: ...


def partition(  # type: ignore[misc]
  fn: Callable[..., Any] | None = None,
  *,
  mesh: Mesh | AbstractMesh | None = None,
  in_specs: Any = None,
  out_specs: Any = None,
  static_argnums: int | Iterable[int] | None = (),
  static_argnames: str | Iterable[str] | None = (),
  donate_argnums: int | Iterable[int] | None = (),
  donate_argnames: str | Iterable[str] | None = (),
) -> Any:
  """Splits `fn`, written for whole arrays, over a mesh of devices. It stands in for `jax.jit`.

  Args:
    fn: A function that `jax.jit` could trace. Without it, the result is a decorator.
    mesh: The devices. By default, those of the arguments, or else the ambient mesh. An
      `AbstractMesh` is enough for `plan` and `lower`.
    in_specs: A pytree prefix of the positional arguments, with a `PartitionSpec` for each subtree.
      The specs need not divide the shapes. By default, each argument keeps the sharding that it
      has, as keyword arguments always do. None for a subtree means replicated, and static if it is
      no array.
    out_specs: The same for the results. None leaves the choice to the partitioner.
    static_argnums: As for `jax.jit`.
    static_argnames: As for `jax.jit`.
    donate_argnums: As for `jax.jit`.
    donate_argnames: As for `jax.jit`.

  Returns:
    A function with the results of `fn`: `jax.Array`s where the sharding divides the shape, and
    `UnevenArray`s elsewhere. It also has `plan`, `eval_shape`, `trace` and `lower`.
  """
  decorate = functools.partial(
    api.Partitioned,
    mesh=mesh,
    in_specs=in_specs,
    out_specs=out_specs,
    static_argnums=static_argnums,
    static_argnames=static_argnames,
    donate_argnums=donate_argnums,
    donate_argnames=donate_argnames,
    analyze_kernel=analyze_kernel,
  )
  return decorate if fn is None else decorate(fn)
