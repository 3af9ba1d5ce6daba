"""Collectives over some axes of the mesh, for every dtype and any number of devices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Fill, Reduction

Combiner = Callable[[list[jax.Array], list[jax.Array]], Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Group:
  """The devices that differ only on `axes`, numbered with the first of them as the major one."""

  mesh: jax.sharding.AbstractMesh
  axes: tuple[int, ...]

  @property
  def names(self) -> tuple[Any, ...]:
    return tuple(self.mesh.axis_names[axis] for axis in self.axes)

  @property
  def sizes(self) -> tuple[int, ...]:
    return tuple(self.mesh.axis_sizes[axis] for axis in self.axes)

  @functools.cached_property
  def size(self) -> int:
    return math.prod(self.sizes)

  def __add__(self, other: "Group") -> "Group":
    return Group(self.mesh, self.axes + other.axes)

  def index(self) -> jax.Array:
    return lax.axis_index(self.names) if self.axes else jnp.int32(0)

  def lookup(self, table: Sequence[int] | np.ndarray) -> Any:
    """This device's entry of `table`."""
    table = np.asarray(table, np.int32)
    steps = np.diff(table)
    if not steps.any():
      return table[0]
    if (steps == steps[0]).all():
      return self.index() * steps[0] + table[0]
    return lax.dynamic_index_in_dim(table, self.index(), keepdims=False)

  def permute(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> jax.Array:
    """Sends `x` along (sender, receiver) pairs. A device that receives nothing gets zeros."""
    # `lax.ppermute` wants its axes in the order of the mesh.
    in_order = Group(self.mesh, tuple(sorted(self.axes)))
    numbers = np.arange(self.size).reshape(in_order.sizes)
    numbers = numbers.transpose([in_order.axes.index(axis) for axis in self.axes]).ravel()
    pairs = [(int(numbers[a]), int(numbers[b])) for a, b in pairs]
    return elements.on_data(lambda data: lax.ppermute(data, in_order.names, pairs), x)

  def shift(self, x: jax.Array, distance: int) -> jax.Array:
    """Device i gets the `x` of device `i - distance`."""
    senders = range(max(0, -distance), min(self.size, self.size - distance))
    return self.permute(x, [(i, i + distance) for i in senders])

  def broadcast(self, x: jax.Array) -> jax.Array:
    """Every device gets the first one's `x`."""
    return self.all_reduce(elements.zero_unless(self.index() == 0, x), Reduction.PICK)

  def reduce_scatter(self, x: jax.Array, dim: int, reduction: Reduction) -> jax.Array:
    add = functools.partial(
      lax.psum_scatter, axis_name=self.names, scatter_dimension=dim, tiled=True
    )
    return _sum(add, x, reduction)

  def all_reduce(self, x: jax.Array, reduction: Reduction) -> jax.Array:
    if reduction in (Reduction.SUM, Reduction.PICK):
      return _sum(functools.partial(lax.psum, axis_name=self.names), x, reduction)
    if x.dtype == np.bool_:
      return self.all_reduce(x.astype(np.uint8), _ON_ZEROS_AND_ONES.get(reduction, reduction)) != 0
    if reduction in (Reduction.MAX, Reduction.MIN) and not jnp.iscomplexobj(x):
      extreme, nan = (lax.pmax, Fill.HIGHEST)
      if reduction == Reduction.MIN:
        extreme, nan = (lax.pmin, Fill.LOWEST)
      if not elements.is_float(x.dtype):
        return extreme(x, self.names)
      # XLA's own all-reduce of floats can lose a NaN.
      return elements.from_ordered(extreme(elements.to_ordered(x, nan), self.names), x.dtype)
    return self.fold([x], lambda a, b: [_BINARY[reduction](a[0], b[0])])[0]

  def fold(self, xs: Sequence[jax.Array], combine: Combiner) -> list[jax.Array]:
    """An all-reduce with any associative function, whose left argument is the earlier devices'."""
    xs, distance = list(xs), 1
    while distance < self.size:
      pairs = [(i + distance, i) for i in range(0, self.size - distance, 2 * distance)]
      combined = combine(xs, [self.permute(x, pairs) for x in xs])
      has_partner = self.index() + distance < self.size
      xs = [lax.select(has_partner, new, old) for new, old in zip(combined, xs)]
      distance *= 2
    return [self.broadcast(x) for x in xs]


def _sum(add: Callable[[jax.Array], jax.Array], x: jax.Array, reduction: Reduction) -> jax.Array:
  if reduction == Reduction.PICK:
    return elements.through_bits(add, x)
  return add(x.astype(np.int32)) != 0 if x.dtype == np.bool_ else add(x)


_ON_ZEROS_AND_ONES = {
  Reduction.AND: Reduction.MIN,
  Reduction.PRODUCT: Reduction.MIN,
  Reduction.OR: Reduction.MAX,
}

_BINARY: dict[Reduction, Callable[[jax.Array, jax.Array], jax.Array]] = {
  Reduction.PRODUCT: lax.mul,
  Reduction.MAX: lax.max,
  Reduction.MIN: lax.min,
  Reduction.AND: lax.bitwise_and,
  Reduction.OR: lax.bitwise_or,
  Reduction.XOR: lax.bitwise_xor,
}
