"""Writes random Pallas expressions of a given shape and dtype, as Python source.

A primitive joins with a line of `SAME_SHAPE` or `REDUCTIONS`, or else with a `@production`.
What NumPy lacks, or does differently, goes in `numpy_pallas.py`.
"""

import math

from smalti.tests.cpu.random_writer import (
  BITS,
  DTYPES,
  FLOATS,
  INTEGERS,
  NUMBERS,
  production,
  replaced,
  sliced,
  tupled,
)

# The result's dtypes, and the source. `x` and `y` have the result's dtype, `p` is boolean, `a` and
# `b` share any numeric dtype, `c` is a small positive constant, and `d` is a dimension.
SAME_SHAPE = (
  (NUMBERS, "{x} + {y}"),
  (NUMBERS, "{x} - {y}"),
  (NUMBERS, "{x} + {c}"),
  (NUMBERS, "jnp.multiply({x}, {y})"),
  (NUMBERS, "jnp.multiply({x}, {c})"),
  (NUMBERS, "-{x}"),
  (NUMBERS, "jnp.abs({x})"),
  (NUMBERS, "jnp.maximum({x}, {y})"),
  (NUMBERS, "jnp.minimum({x}, {y})"),
  (DTYPES, "jnp.where({p}, {x}, {y})"),
  (FLOATS, "jnp.floor({x} / {c})"),
  (FLOATS, "jnp.floor(jnp.sqrt(jnp.abs({x})))"),
  (FLOATS, "jnp.round(jnp.tanh({x}))"),
  (FLOATS, "jnp.round(jnp.exp(jnp.minimum({x}, {c})))"),
  (INTEGERS, "{x} // {c}"),
  (INTEGERS, "{x} % {c}"),
  (INTEGERS, "{x} << {c}"),
  (INTEGERS, "{x} >> {c}"),
  (INTEGERS, "jnp.sign({x})"),
  (BITS, "{x} & {y}"),
  (BITS, "{x} | {y}"),
  (BITS, "{x} ^ {y}"),
  (BITS, "~{x}"),
  (DTYPES, "jnp.flip({x}, {d})"),
  (DTYPES, "jnp.roll({x}, 3, {d})"),
  (INTEGERS, "jnp.cumsum({x}, {d}, {x}.dtype)"),
  *((("bool",), f"{{a}} {comparison} {{b}}") for comparison in ("<", "<=", "==", "!=", ">", ">=")),
)
REDUCTIONS = (
  (NUMBERS, "jnp.sum({x}, dtype={dtype}, {how})"),
  (NUMBERS, "jnp.max({x}, {how})"),
  (NUMBERS, "jnp.min({x}, {how})"),
  (INTEGERS, "jnp.prod({x}, dtype={dtype}, {how})"),
  (("bool",), "jnp.any({x}, {how})"),
  (("bool",), "jnp.all({x}, {how})"),
)


@production(16)
def same_shape(w, shape, dtype, depth):
  source = w.choice(
    [s for dtypes, s in SAME_SHAPE if dtype in dtypes and (shape or "{d}" not in s)]
  )
  compared = w.dtype(NUMBERS)
  types = {"x": dtype, "y": dtype, "p": "bool", "a": compared, "b": compared}
  operands = {k: w.value(shape, t, depth) for k, t in types.items() if f"{{{k}}}" in source}
  return source.format(**operands, c=f"{dtype}({w.randint(1, 3)})", d=w.randrange(len(shape) or 1))


@production(2)
def convert(w, shape, dtype, depth):
  return str(w.fitted(w.value(shape, w.dtype(), depth), shape, dtype))


@production(1)
def constant(w, shape, dtype, depth):
  return f"jnp.full({shape}, {w.randrange(4)}, {dtype})"


@production(2)
def iota(w, shape, dtype, depth):
  if not shape:
    return f"jnp.int32({w.index(9)})" if dtype == "int32" else None
  ramp = w.let(f"lax.broadcasted_iota(int32, {shape}, {w.randrange(len(shape))})", shape, "int32")
  return f"{ramp} < {w.index(max(shape))}" if dtype == "bool" else w.fitted(ramp, shape, dtype)


@production(4)
def broadcast(w, shape, dtype, depth):
  source = [1 if w.chance(0.5) else n for n in shape[w.choice((0, 0, len(shape) // 2)) :]]
  return f"jnp.broadcast_to({w.value(source, dtype, depth)}, {shape})"


@production(3)
def transpose(w, shape, dtype, depth):
  order = tuple(w.sample(range(len(shape)), len(shape)))
  source = [shape[order.index(d)] for d in range(len(shape))]
  return len(shape) > 1 and f"jnp.transpose({w.value(source, dtype, depth)}, {order})"


@production(2)
def reshape(w, shape, dtype, depth):
  return f"{w.value(w.regrouping(shape), dtype, depth)}.reshape({shape})"


@production(2)
def cut(w, shape, dtype, depth):
  source = [n + w.choice((0, 0, 1, 3, n)) for n in shape]
  return shape and sliced(w, w.value(source, dtype, depth), shape)


@production(2)
def against_the_grain(w, shape, dtype, depth):
  """Costly work on two values that may lie in memory in opposite orders."""
  if len(shape) < 2 or dtype not in FLOATS:
    return None
  x, y = w.value(shape, dtype, 0), w.value(shape[::-1], dtype, 0)
  return f"jnp.round(jnp.tanh({x} - {y}.T)) + {x}"


@production(3)
def less_a_row_statistic(w, shape, dtype, depth):
  """As attention does it: the statistic is repeated over some lanes, and those are tiled."""
  counts = [k for k in (2, 3, 4) if shape and shape[-1] % k == 0]
  if not counts or dtype == "bool":
    return None
  count, x = w.choice(counts), w.value(shape, dtype, depth)
  lanes = (*shape[:-1], shape[-1] // count)
  statistic = f"jnp.broadcast_to(jnp.max({x}, axis=-1, keepdims=True), {lanes})"
  return f"{x} - jnp.tile({statistic if w.chance(0.5) else w.value(lanes, dtype, depth)}, {count})"


@production(2)
def concatenate(w, shape, dtype, depth):
  if not shape or shape[d := w.randrange(len(shape))] == 1:
    return None
  if shape[d] <= 3:
    parts = (w.value(replaced(shape, d), dtype, depth) for _ in range(shape[d]))
    return f"jnp.stack({tupled(parts)}, {d})"
  first = w.part(shape[d] - 1)
  parts = (w.value(replaced(shape, d, n), dtype, depth) for n in (first, shape[d] - first))
  return f"jnp.concatenate({tupled(parts)}, {d})"


@production(1)
def tile(w, shape, dtype, depth):
  counts = tuple(w.choice([k for k in (1, 2, 3, 4) if n % k == 0]) for n in shape)
  return f"jnp.tile({w.value([n // k for n, k in zip(shape, counts)], dtype, depth)}, {counts})"


@production(1)
def update(w, shape, dtype, depth):
  if not shape:
    return None
  x, part = w.value(shape, dtype, depth), w.value(map(w.part, shape), dtype, depth)
  starts = tupled(f"jnp.int32({w.index(n)})" for n in shape)
  return f"lax.dynamic_update_slice({x}, {part}, {starts})"


@production(4)
def reduce(w, shape, dtype, depth):
  ones = [d for d, n in enumerate(shape) if n == 1]
  keep = bool(ones) and w.chance(0.8)
  rank = len(shape) + (0 if keep else w.choice((1, 1, 2)))
  axes = tuple(ones if keep else w.sample(range(rank), rank - len(shape)))
  source, kept = [], iter(n for n in shape if n > 1 or not keep)
  room = list(shape)
  for d in range(rank):
    source.append(w.size(*room) if d in axes else next(kept))
    room += source[-1:] * (d in axes)
  if dtype == "int32" and len(axes) == 1 and w.chance(0.2):
    x = w.value(source, w.dtype(NUMBERS), depth)
    return f"jnp.arg{w.choice(('min', 'max'))}({x}, {axes[0]}, keepdims={keep}).astype(int32)"
  form = w.choice([form for dtypes, form in REDUCTIONS if dtype in dtypes])
  if w.interpreted and dtype in ("bfloat16", "float16"):  # XLA would round each partial sum.
    form = form.replace("{dtype}, {how})", "float32, {how}).astype({dtype})")
  how = f"axis={axes}, keepdims={keep}"
  return form.format(x=w.value(source, dtype, depth), dtype=dtype, how=how)


@production(4)
def masked_dot(w, shape, dtype, depth):
  if dtype != "float32" or len(shape) != 2 or not (product := dot(w, shape, dtype, depth)):
    return None
  row, column = (f"lax.broadcasted_iota(int32, {tuple(shape)}, {d})" for d in w.sample((0, 1), 2))
  mask = f"{column} <= {row} + {w.randint(-20, 5)}"
  if w.chance(0.3):
    mask = f"({mask}) & ({w.value(shape, 'bool', 1)})"
  if w.chance(0.5):
    return f"jnp.where({mask}, {product}, {w.value(shape, dtype, 1)})"
  return f"{product} + jnp.where({mask}, float32(0), float32('-inf'))"


@production(4)
def dot(w, shape, dtype, depth):
  if dtype not in (*FLOATS, "int32", "int64"):
    return None
  batch, split = sorted(w.choices(range(len(shape) + 1), k=2))
  if len(shape) >= 2 and w.chance(0.7):
    batch, split = len(shape) - 2, len(shape) - 1
  sizes = dict(enumerate(shape))
  free = range(batch, split), range(split, len(shape))
  widest = math.prod(shape[:batch]) * max(math.prod(shape[d] for d in side) for side in free)
  for label in "kl"[: w.choice((0, 1, 1, 1, 1, 1, 2))]:
    sizes[label] = w.size(max(widest, math.prod(shape) // 100))
    if w.large and widest <= 600 and math.prod(shape) <= 40_000 and w.chance(0.3):
      sizes[label] = w.choice((600, 1100, 2200))  # So deep that it is done in pieces.
    widest *= sizes[label] ** 2
  summed = [label for label in "kl" if label in sizes]
  narrow = {"float32": ("bfloat16", "float16"), "int32": ("int8", "uint8")}.get(dtype, ())
  given = w.choice((dtype, dtype, *narrow))
  operands, orders = [], []
  for side in free:
    order = list(side)
    for label in (*summed, *range(batch)):
      order.insert(w.randint(0, len(order)) if label in summed or w.chance(0.3) else 0, label)
    operands.append(w.value([sizes[label] for label in order], given, min(depth, 1)))
    orders.append(order)
  numbers = tuple(
    tuple(tuple(map(order.index, labels)) for order in orders) for labels in (summed, range(batch))
  )
  return f"lax.dot_general({operands[0]}, {operands[1]}, {numbers}, preferred_element_type={dtype})"
