"""Random whole-array programs for the partitioner's fuzzer.

Values stay small whole numbers, even as floats, so every order of summation gives the same answer
and results can be compared exactly.
"""

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

from smalti.tests.spmd import random_kernels

Function = Callable[..., Any]

SIZES = (1, 2, 3, 3, 4, 5, 5, 6, 7, 8, 9, 12, 13)
MESHES = ((2,), (3,), (4,), (5,), (7,), (8,), (2, 2), (3, 2), (2, 3), (2, 4), (1, 3), (2, 2, 2))
AXES = ("x", "y", "z")


@dataclasses.dataclass(frozen=True)
class Program:
  function: Function
  mesh: tuple[int, ...]
  args: Sequence[np.ndarray]
  in_specs: Sequence[jax.P]
  out_specs: Sequence[jax.P | None]
  steps: Sequence[str]


def chip_of(seed: int) -> str | None:
  """The virtual chip under which a program must be generated and run."""
  return (None, "tpu-v5e", "h100")[seed % 3]


def small(x: jax.Array) -> jax.Array:
  """Wraps into [-6, 6]. The offset keeps the remainder from being a negative zero."""
  return lax.rem(x + 13 * 2**15, np.array(13, x.dtype)) - 6


class Builder:
  """Each `op_*` method takes a shape, and returns a function of an array of that shape."""

  def __init__(self, seed: int):
    self.rng = random.Random(seed)
    self.numbers = np.random.default_rng(seed)
    self.chip = chip_of(seed)
    self.mesh = self.rng.choice(MESHES)
    self.dtype = self.rng.choice((np.float32, np.float32, np.int32))
    self.args: list[np.ndarray] = []
    self.inputs: Sequence[Any] = ()  # The arguments, while the program is being traced.

  def spec(self, rank: int) -> jax.P:
    entries: list[tuple[str, ...]] = [()] * rank
    for axis in self.rng.sample(AXES[: len(self.mesh)], len(self.mesh)):
      if rank and self.rng.random() < 0.8:
        entries[self.rng.randrange(rank)] += (axis,)
    return jax.P(*(entry or None for entry in entries))

  def shape(self, rank: int) -> tuple[int, ...]:
    return tuple(0 if self.rng.random() < 0.01 else self.rng.choice(SIZES) for _ in range(rank))

  def argument(
    self, shape: Sequence[int], low: int = -6, high: int = 7, dtype: Any = None
  ) -> Function:
    """Adds an argument, and returns a function that reads it."""
    self.args.append(self.numbers.integers(low, high, shape).astype(dtype or self.dtype))
    number = len(self.args) - 1
    return lambda: self.inputs[number]

  def index(self, shape: Sequence[int], size: int) -> Function:
    return self.argument(shape, -size - 2, size + 3, np.int32)

  def axis(self, shape: Sequence[int]) -> int:
    return self.rng.randrange(len(shape))

  def replaced(self, shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])

  def op_elementwise(self, shape):
    other = self.argument([n if self.rng.random() < 0.8 else 1 for n in shape])
    f = self.rng.choice(
      (jnp.add, jnp.multiply, jnp.maximum, lambda a, b: jnp.where(a > b, a - 1, -b), jnp.subtract)
    )
    return lambda x: f(x, other())

  def op_transpose(self, shape):
    order = self.rng.sample(range(len(shape)), len(shape))
    return lambda x: x.transpose(order)

  def op_broadcast(self, shape):
    axis, size = self.rng.randint(0, len(shape)), self.rng.choice(SIZES[:6])
    target = (*shape[:axis], size, *shape[axis:])
    along = self.axis(target)
    return lambda x: jnp.expand_dims(x, axis) + lax.broadcasted_iota(x.dtype, target, along)

  def op_reshape(self, shape):
    left, target = math.prod(shape), []
    for _ in range(self.rng.randint(0, 2)):
      target.append(self.rng.choice([n for n in range(1, left + 1) if left % n == 0] or [1]))
      left //= target[-1]
    return lambda x: x.reshape(*target, left)

  def op_reduce(self, shape):
    axes = tuple(self.rng.sample(range(len(shape)), self.rng.randint(1, len(shape))))
    keep = len(axes) == len(shape) or self.rng.random() < 0.3
    f = self.rng.choice(
      (
        jnp.sum,
        jnp.sum,
        jnp.max,
        jnp.min,
        lambda x, *a, **k: jnp.prod(jnp.where(x > 0, 1, -1), *a, **k),
        lambda x, *a, **k: jnp.all(x > -6, *a, **k),
        lambda x, *a, **k: jnp.any(x > 5, *a, **k),
        lambda x, *a, **k: jnp.bitwise_xor.reduce(x.astype(np.int32), axes[0], keepdims=True),
        lambda x, *_, **__: lax.reduce(x, x.dtype.type(3), lambda a, b: jnp.maximum(b, a), axes)[
          None
        ],
      )
    )
    return lambda x: f(x, axes, keepdims=keep)

  def op_arg_extremum(self, shape):
    f, axis = self.rng.choice((jnp.argmax, jnp.argmin)), self.axis(shape)
    return lambda x: f(x, axis, keepdims=len(shape) == 1)

  def op_dot(self, shape):
    axes = self.rng.sample(range(len(shape)), self.rng.randint(1, len(shape)))
    batches = self.rng.randrange(len(axes))
    other = self.argument([shape[d] for d in axes] + list(self.shape(1)))
    own = list(range(len(axes)))
    numbers = ((axes[batches:], own[batches:]), (axes[:batches], own[:batches]))
    return lambda x: lax.dot_general(x, other(), numbers)

  def op_concatenate(self, shape):
    axis = self.axis(shape)
    others = [
      self.argument(self.replaced(shape, axis, n)) for n in self.shape(self.rng.randint(1, 2))
    ]
    at = self.rng.randint(0, len(others))

    def concatenate(x):
      parts = [other() + 1 for other in others]
      return jnp.concatenate([*parts[:at], x, *parts[at:]], axis)

    return concatenate

  def op_slice(self, shape):
    def part(n):
      start = self.rng.randrange(n)
      return slice(start, self.rng.randint(start + 1, n), self.rng.choice((1, 1, 2, 3)))

    index = tuple(part(n) if self.rng.random() < 0.6 else slice(None) for n in shape)
    return lambda x: x[index]

  def op_split(self, shape):
    axis = self.axis(shape)
    cut = self.rng.randint(0, shape[axis])
    return lambda x: jnp.concatenate(
      [p * n for n, p in enumerate(jnp.split(x, [cut], axis), 1)][::-1], axis
    )

  def op_stack(self, shape):
    old, new = self.axis(shape), self.axis(shape)
    return lambda x: jnp.stack(jnp.unstack(x, axis=old)[::-2], new)

  def op_pad(self, shape):
    config = [
      (self.rng.randint(-1, 5), self.rng.randint(-1, 5), self.rng.choice((0, 0, 1, 2)))
      if self.rng.random() < 0.6
      else (0, 0, 0)
      for _ in shape
    ]
    value = self.argument(())
    return lambda x: lax.pad(x, value(), config)

  def op_rearrange(self, shape):
    axis, n, shift = self.axis(shape), self.rng.randint(-9, 9), self.index((), 5)
    widths = [(self.rng.randint(0, 3), self.rng.randint(0, 3)) for _ in shape]
    return self.rng.choice(
      (
        lambda x: jnp.flip(x, axis),
        jnp.flip,
        lambda x: jnp.roll(x, n, axis),
        lambda x: jnp.roll(x, n),
        lambda x: jnp.roll(x, shift(), axis),
        lambda x: jnp.tile(x, self.replaced([1] * len(shape), axis, abs(n) + 1)),
        lambda x: jnp.repeat(x, 2, axis),
        lambda x: jnp.pad(x, widths, "wrap" if n % 2 else "reflect"),
      )
    )

  def starts(self, shape):
    starts = [self.index((), n) for n in shape]
    known = [self.rng.randint(0, n) if self.rng.random() < 0.3 else None for n in shape]
    return lambda: [start() if k is None else k for start, k in zip(starts, known)]

  def window(self, shape):
    return [self.rng.choice((n, 1, self.rng.randint(1, n))) for n in shape]

  def op_dynamic_slice(self, shape):
    starts, sizes = self.starts(shape), self.window(shape)
    return lambda x: lax.dynamic_slice(x, starts(), sizes)

  def op_dynamic_update(self, shape):
    starts, update = self.starts(shape), self.argument(self.window(shape))
    return lambda x: lax.dynamic_update_slice(x, update(), starts())

  def op_update_slice(self, shape):
    sizes = self.window(shape)
    starts = [self.rng.randint(0, n - size) for n, size in zip(shape, sizes)]
    index, update = tuple(slice(a, a + n) for a, n in zip(starts, sizes)), self.argument(sizes)
    kind = self.rng.choice(("set", "add", "max"))
    return lambda x: getattr(x.at[index], kind)(update())

  def op_cumulative(self, shape):
    f = self.rng.choice((lax.cumsum, lax.cummax, lax.cummin, lax.cumprod))
    axis, reverse = self.axis(shape), self.rng.random() < 0.5
    return lambda x: f(jnp.where(x > 0, 1, -1) if f is lax.cumprod else x, axis, reverse)

  def op_sort(self, shape):
    axis = self.axis(shape)
    k = self.rng.randint(1, shape[axis])
    return self.rng.choice(
      (
        lambda x: jnp.sort(x, axis),
        lambda x: jnp.argsort(x, axis, descending=bool(k % 2)),
        lambda x: sum(lax.top_k(x, k, axis=axis)),
      )
    )

  def op_gather(self, shape):
    axis, mode = self.axis(shape), self.rng.choice(("clip", "fill"))
    options = {"mode": mode, "fill_value": 5 if mode == "fill" else None}
    match self.rng.randrange(3):
      case 0:
        index = self.index(self.shape(self.rng.randint(1, 2)), shape[axis])
        return lambda x: jnp.take(x, index(), axis, **options)
      case 1:
        index = self.index(self.replaced(shape, axis, self.rng.choice(SIZES)), shape[axis])
        return lambda x: jnp.take_along_axis(x, index(), axis, **options)
    index, sizes = self.index((self.rng.choice(SIZES), 1), shape[axis]), self.window(shape)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, len(shape) + 1)), (), (axis,))
    return lambda x: lax.gather(x, index(), numbers, sizes, **options)

  def op_scatter(self, shape):
    axis, count = self.axis(shape), self.rng.choice(SIZES)
    mode = self.rng.choice(("clip", "drop"))
    index = self.index((count,), shape[axis])
    if self.rng.random() < 0.3:
      update = self.argument((count, *self.window(shape)))
      numbers = lax.ScatterDimensionNumbers(tuple(range(1, len(shape) + 1)), (), (axis,))
      return lambda x: lax.scatter_add(x, index()[:, None], update(), numbers, mode=mode)
    kind = self.rng.choice(("add", "subtract", "min", "max", "set"))
    update = self.argument(self.replaced(shape, axis, count))

    def scatter(x):
      at = x.at[(slice(None),) * axis + (index(),)]
      # Which of two writes to one place wins is unspecified, so they write the same.
      return getattr(at, kind)(4 if kind == "set" else update(), mode=mode)

    return scatter

  def sliding(self, rank):
    def draw(*choices):
      return tuple(self.rng.choice(choices) for _ in range(rank))

    return (
      draw(1, 2, 3, 4),
      draw(1, 1, 2, 3),
      tuple(zip(draw(0, 1, 2), draw(0, 1, 3))),
      draw(1, 1, 1, 2),
      draw(1, 1, 2),
    )

  def op_convolution(self, shape):
    shape = (1,) * (3 - len(shape)) + shape
    window, strides, padding, dilation, spacing = self.sliding(len(shape) - 2)
    groups = self.rng.choice([1, *(n for n in range(1, 14) if shape[1] % n == 0)])
    weights = self.argument((groups * self.rng.randint(1, 3), shape[1] // groups, *window))

    def convolve(x):
      x, w = x.reshape(shape).astype(np.float32), weights().astype(np.float32)
      return lax.conv_general_dilated(x, w, strides, padding, dilation, spacing, None, groups)

    return convolve

  def op_pool(self, shape):
    window, strides, padding, dilation, spacing = self.sliding(len(shape))
    kind = self.rng.randrange(4)

    def pool(x):
      x = x.astype(np.float32)
      if kind == 0:
        return lax.reduce_window(x, 0.0, lax.add, window, strides, padding, dilation, spacing)
      if kind == 1:
        signs = jnp.where(x > 0, 1.0, -1.0)
        return lax.reduce_window(signs, 1.0, lax.mul, window, strides, padding, dilation, spacing)
      initial, f = (-np.inf, lax.max) if kind == 2 else (np.inf, lax.min)
      y = lax.reduce_window(x, initial, f, window, strides, padding)
      return jnp.where(jnp.isinf(y), 0, y)

    return pool

  def op_random(self, shape):
    seed, axis = self.rng.randrange(99), self.axis(shape)

    def add_noise(x):
      key = jax.random.key(seed)
      if seed % 3:
        return x + jax.random.bits(key, shape, np.uint8)
      draw = jax.vmap(
        lambda k: jax.random.bits(k, shape[:axis] + shape[axis + 1 :], np.uint8), 0, axis
      )
      return x + draw(jnp.roll(jax.random.split(key, shape[axis]), 1))

    return add_noise

  def op_kernel(self, shape):
    kernel, batched = random_kernels.draw(self.rng, self.chip), len(shape) == 3
    if 0 in shape or max(shape) > 64:
      raise ValueError("a grid must have steps, and not too many")
    return jax.vmap(kernel) if batched else lambda x: kernel(x.reshape(len(x), -1))

  def op_fourier(self, shape):
    """A circular convolution, which is whole numbers again."""
    axes = sorted(self.rng.sample(range(len(shape)), self.rng.randint(1, min(3, len(shape)))))
    sizes, other = [shape[d] for d in axes], self.argument(shape, -1, 2)
    forward, back = self.rng.choice(
      [(jnp.fft.fftn, jnp.fft.ifftn), (jnp.fft.rfftn, jnp.fft.irfftn)]
    )
    if 0 in shape:
      raise ValueError("there is nothing to transform")
    return lambda x: jnp.round(
      back(forward(x, sizes, axes) * forward(other(), sizes, axes), sizes, axes).real
    )

  def op_narrow_dot(self, shape):
    """Its sums are exact in f32, and too long for bf16."""
    other = self.argument((shape[-1], self.rng.choice(SIZES)), -60, 61)

    def product(x):
      y = (x * 9).astype(jnp.bfloat16) @ other().astype(jnp.bfloat16)
      return lax.reduce_precision(y.astype(np.float32), 8, 7)  # XLA may skip a mere conversion.

    return product

  def op_infinite_window(self, shape):
    """A window that is longer than the result, and may meet infinities."""
    taps = self.argument((1, 1, self.rng.randint(shape[-1] // 2 + 1, shape[-1])), 1, 4)

    def convolve(x):
      rows = jnp.where(x == 6, jnp.inf, x).astype(np.float32).reshape(-1, 1, shape[-1])
      y = lax.conv(rows, taps().astype(np.float32), (1,), "VALID")
      return jnp.nan_to_num(y[:, 0], nan=1, posinf=2)

    return convolve

  def op_custom_partitioning(self, shape):
    """Its callback wants the last dimension whole, or else communicates along it."""
    communicates = self.rng.random() < 0.5
    op = custom_partitioning(lambda x: x - x.max(-1, keepdims=True))

    def partition(mesh, args, _):
      *batch, last = args[0].sharding.spec
      last = last if communicates else None
      sharding = jax.NamedSharding(mesh, jax.P(*batch, last))
      return (
        mesh,
        lambda x: x - lax.pmax(x.max(-1, keepdims=True), last or ()),
        sharding,
        (sharding,),
      )

    op.def_partition(partition, sharding_rule="... i -> ... i")
    return lambda x: op(x)

  def op_ref(self, shape):
    row, at = self.argument(shape[1:]), self.rng.randrange(shape[0])

    def update(x):
      ref = jax.new_ref(x)
      ref[at] += row()
      lax.fori_loop(0, 2, lambda i, _: ref.__setitem__(..., ref[...][::-1] + i), None)
      return jax.freeze(ref)

    return update

  def op_constraint(self, shape):
    spec = self.spec(len(shape))
    return lambda x: (
      x if jax.sharding.get_abstract_mesh().empty else lax.with_sharding_constraint(x, spec)
    )

  def op_control_flow(self, shape):
    other, axis, turns = self.argument(shape), self.axis(shape), self.argument((), 0, 4, np.int32)
    reverse = self.rng.random() < 0.5

    def step():  # A new function each time: JAX would cache one, with a stale `other`.
      return lambda x: small(jnp.roll(x, 1, axis) + other() * jnp.max(x, axis, keepdims=True))

    def scan(x):
      carry, ys = lax.scan(lambda c, row: (small(c + row), c * row.sum()), x[0], x, reverse=reverse)
      return ys + carry

    def sweep(x):  # Its steps are independent unless it looks back.
      def update(i, y):
        row = lax.dynamic_index_in_dim(y, i - reverse, axis)
        row += lax.dynamic_index_in_dim(other(), i, axis).max() + i
        return lax.dynamic_update_index_in_dim(y, small(row), i, axis)

      return lax.fori_loop(0, shape[axis], update, x)

    def countdown(row):
      return lax.while_loop(lambda r: jnp.max(r) > 0, lambda r: r - 2, row)

    return self.rng.choice(
      (
        scan,
        sweep,
        lambda x: lax.map(lambda row: row - row.min(), x),
        lambda x: lax.fori_loop(0, turns(), lambda _, c: step()(c), x),
        lambda x: lax.fori_loop(0, 2, lambda _, c: lax.cond(c.sum() > 0, step(), jnp.flip, c), x),
        lambda x: lax.switch(turns(), (step(), jnp.flip, lambda _: other()), x),
        jax.vmap(countdown),
        lambda x: jax.checkpoint(step())(x),
      )
    )

  def op_gradient(self, shape):
    """The cotangents of an op that is linear, or nearly so, in each of its arguments."""
    first = len(self.args)
    name = self.rng.choice(
      "concatenate convolution convolution dot dynamic_slice dynamic_update gather pad pool pool "
      "rearrange reshape slice split stack".split()
    )
    f = getattr(self, f"op_{name}")(shape)
    floats = [n for n in range(first, len(self.args)) if self.args[n].dtype == np.float32]
    wanted = self.rng.randint(0, len(floats))

    def gradient(x):
      inputs = self.inputs

      def with_arguments(x, *changed):
        self.inputs = [dict(zip(floats, changed)).get(n, old) for n, old in enumerate(inputs)]
        return f(x)

      y, pull_back = jax.vjp(with_arguments, x, *(inputs[n] for n in floats))
      self.inputs = inputs
      return jnp.atleast_1d(pull_back(small(y))[wanted])

    return gradient


_OPS = [name for name in vars(Builder) if name.startswith("op_")] + ["op_gradient"] * 3
_OPS += ["op_kernel"]


def generate(seed: int) -> Program:
  builder = Builder(seed)
  rng = builder.rng
  shape = builder.shape(rng.randint(1, 3))
  first = builder.argument(shape)
  stages: list[Function] = []
  shapes, names = [], []
  length = rng.randint(1, 5)
  while len(stages) < length:
    name, count = rng.choice(_OPS), len(builder.args)
    try:
      f = getattr(builder, name)(shape)

      def stage(x: jax.Array, f: Function = f) -> jax.Array:
        return small(f(x).astype(builder.dtype))

      def probe(x: jax.Array, args: Sequence[jax.Array]) -> jax.Array:
        builder.inputs = args
        return stage(x)

      result = jax.eval_shape(probe, jax.ShapeDtypeStruct(shape, builder.dtype), builder.args)
    except (IndexError, NotImplementedError, TypeError, ValueError, ZeroDivisionError):
      result = None  # JAX itself refuses the op for this shape or dtype.
    if result is None or not 1 <= result.ndim <= 4 or result.size > 4000:
      del builder.args[count:]
      continue
    shape = result.shape
    stages.append(stage)
    shapes.append(shape)
    names.append(f"{name[3:]} -> {shape}")
  kept = sorted({rng.randrange(length), length - 1})

  def function(*args: jax.Array) -> list[jax.Array]:
    builder.inputs = args
    values = [first()]
    for stage in stages:
      values.append(stage(values[-1]))
    return [values[n + 1] for n in kept]

  in_specs = [builder.spec(arg.ndim) for arg in builder.args]
  out_specs = [builder.spec(len(shapes[n])) if rng.random() < 0.6 else None for n in kept]
  return Program(function, builder.mesh, builder.args, in_specs, out_specs, names)
