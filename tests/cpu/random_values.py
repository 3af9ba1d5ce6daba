"""Writes random Pallas expressions of a given shape and dtype, as Python source.

An elementwise primitive joins with a line of `ELEMENTWISE`, and any other with a `@production`.
What NumPy lacks, or does differently, goes in `numpy_pallas.py`.
"""

import contextlib
import dataclasses
import math
import random

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int32", "int8", "int16", "int64", "uint8", "uint16", "uint32")
NUMBERS, BITS = FLOATS + INTEGERS, (*INTEGERS, "bool")
DTYPES = (*NUMBERS, "bool")

# The result's dtypes, and the source. `x` and `y` have the result's dtype, `p` is boolean, `a` and
# `b` share any numeric dtype, and `c` is a small positive constant.
ELEMENTWISE = (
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
_SMALL = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 33)
_LARGE = (31, 48, 64, 100, 128, 130, 256, 300, 530)


@dataclasses.dataclass(frozen=True)
class Array:
  """A value, or a ref, by the source that names it."""

  source: str
  shape: tuple[int, ...]
  dtype: str

  def __str__(self):
    return self.source


def tupled(items):
  items = list(map(str, items))
  return f"({', '.join(items)}{',' * (len(items) == 1)})"


def subscript(items):
  return f"[{', '.join(map(str, items)) or '...'}]"


def replaced(items, position, *new):
  return (*items[:position], *new, *items[position + 1 :])


class Writer(random.Random):
  """The lines of a kernel so far, and what is in scope after them."""

  def __init__(self, seed):
    super().__init__(seed)
    self.lines, self.indent, self.names = [], 1, 0
    self.values, self.refs, self.counters = [], [], []
    self.scalars = [0]  # Prefetched, so the compiler cannot know them.
    self.large, self.x64 = self.chance(0.25), self.chance(0.1)
    # Few sizes and dtypes, so that values often fit together as they are.
    self.sizes = self.sample(_SMALL, 3) + self.sample(_LARGE, 2) * 3 * self.large
    available = [t for t in DTYPES if self.x64 or not t.endswith("64")]
    self.dtypes = [self.choice(("float32", "float32", "int32"))] * 3 + self.sample(available, 2)

  def chance(self, probability):
    return self.random() < probability

  def name(self, prefix):
    self.names += 1
    return f"{prefix}{self.names}"

  def line(self, text):
    self.lines.append("  " * self.indent + text)

  def let(self, source, shape, dtype):
    self.values.append(Array(self.name("v"), tuple(shape), dtype))
    self.line(f"{self.values[-1]} = {source}")
    return self.values[-1]

  @contextlib.contextmanager
  def block(self, *heading):
    for text in heading:
      self.line(text)
    outer = self.values[:], self.refs[:], self.counters[:]
    self.indent += 1
    yield
    self.indent -= 1
    self.values, self.refs, self.counters = outer

  def dtype(self, among=DTYPES):
    return self.choice([t for t in self.dtypes if t in among] or among[:1])

  def size(self, *beside):
    """The size of one more dimension."""
    room = (160_000 if self.large else 3000) // math.prod(beside)
    return self.choice([n for n in self.sizes if n <= room] or [1])

  def shape(self):
    shape = ()
    for _ in range(self.choice((0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4))):
      shape = (self.size(*shape), *shape)
    return shape

  def hidden(self, number):
    self.scalars.append(number)
    return f"s[{len(self.scalars) - 1}]"

  def index(self, count):
    """An integer below `count`, of which the compiler may know all, something or nothing."""
    number = self.randrange(count)
    if self.chance(0.4):
      return str(number)
    if self.counters and self.chance(0.6):
      counter, end = self.choice(self.counters)
      if end <= count:
        step = self.randint(1, (count - 1) // max(1, end - 1) or 1)
        return f"{counter} * {step} + {self.randrange(count - (end - 1) * step)}"
      return f"({counter} + {number}) % {count}"
    return self.hidden(number) if self.chance(0.8) else f"{self.value((), 'int32', 1)} % {count}"

  def span(self, size, within):
    """An index that takes `size` elements of a ref's dimension."""
    if size == within:
      return ":"
    stride = self.randint(1, (within - 1) // max(1, size - 1)) if self.chance(0.3) else 1
    start = self.index(within - (size - 1) * stride)
    return f"pl.ds({start}, {size}{f', {stride}' * (stride > 1)})"

  def part(self, size):
    return self.choice([size, self.randint(1, size), *(n for n in self.sizes if n <= size)])

  def regrouping(self, shape):
    """Another shape with as many elements."""
    left, new = math.prod(shape), []
    for _ in range(self.randrange(3)):
      divisors = [n for n in range(1, min(left, 600) + 1) if left % n == 0]
      new.append(self.choice([n for n in shape if left % n == 0] * 4 + divisors))
      left //= new[-1]
    return (left, *new)

  def view(self, ref):
    """A ref after any number of transforms."""
    while ref.shape and self.chance(0.45):
      kind, rank = self.random(), len(ref.shape)
      if kind < 0.2:
        shape = self.regrouping(ref.shape)
        transform = f".reshape({shape})"
      elif kind < 0.4:
        order = tuple(self.sample(range(rank), rank))
        transform, shape = f".transpose({order})", [ref.shape[d] for d in order]
      else:
        sizes = [0 if self.chance(0.2) else self.part(n) for n in ref.shape]
        indices = [self.span(m, n) if m else self.index(n) for m, n in zip(sizes, ref.shape)]
        transform, shape = f".at{subscript(indices)}", [m for m in sizes if m]
      ref = Array(f"{ref}{transform}", tuple(shape), ref.dtype)
    return ref

  def picks(self, ref):
    """A subscript with integer arrays in it that takes no element twice, and its shape."""
    dims = sorted(self.sample(range(len(ref.shape)), min(len(ref.shape), self.randint(1, 2))))
    count, indices = self.part(ref.shape[dims[0]]), [":"] * len(ref.shape)
    for d in dims:
      n, ramp = ref.shape[d], f"lax.broadcasted_iota(int32, ({count},), 0)"
      shift = self.index(n) if d == dims[0] else self.value((count,), "int32", 1)
      indices[d] = self.let(f"({shift} {self.choice('+-')} {ramp}) % {n}", (count,), "int32")
    shape = [n for d, n in enumerate(ref.shape) if d not in dims]
    shape.insert(dims[0] if dims[-1] - dims[0] < len(dims) else 0, count)
    return subscript(indices), tuple(shape)

  def value(self, shape, dtype, depth=3):
    """Writes what computes a value, with operations nested at most `depth` deep."""
    shape = tuple(shape)
    while depth > 0 and self.chance(0.85):
      (write,) = self.choices(list(PRODUCTIONS), list(PRODUCTIONS.values()))
      if source := write(self, shape, dtype, depth - 1):
        return self.let(source, shape, dtype)
    if self.values and self.chance(0.4):
      return self.fitted(self._closest(self.values, shape), shape, dtype)
    return self.fitted(self._load(shape), shape, dtype)

  def _closest(self, arrays, shape):
    """Most likely one that need not be repeated to fill `shape`, which would hide mistakes."""
    size = math.prod(shape)
    weights = [min(1, math.prod(x.shape) / size) ** 0.5 + 5 * (x.shape == shape) for x in arrays]
    return self.choices(arrays, weights)[0]

  def _load(self, shape):
    if not self.refs:
      return self.choice(self.values)
    ref = self._closest(self.refs, shape)
    if ref.shape != shape or self.chance(0.3):
      ref = self.view(ref)
    if ref.shape and self.chance(0.08):
      index, picked = self.picks(ref)
      return self.let(f"{ref}{index}", picked, ref.dtype)
    extra = len(ref.shape) - len(shape)
    wanted = [0] * extra + list(shape) if extra >= 0 else ref.shape
    sizes = [min(m, n) for m, n in zip(wanted, ref.shape)]
    indices = [self.span(m, n) if m else self.index(n) for m, n in zip(sizes, ref.shape)]
    return self.let(f"{ref}{subscript(indices)}", [m for m in sizes if m], ref.dtype)

  def fitted(self, x, shape, dtype):
    """`x`, moved and converted as it takes to have `shape` and `dtype`."""
    if x.dtype != dtype:
      small = " % 9" if x.dtype in INTEGERS and dtype in FLOATS else ""
      x = self.let(f"lax.convert_element_type({x}{small}, {dtype})", x.shape, dtype)
    if x.shape != shape and math.prod(x.shape) == math.prod(shape):
      return self.let(f"{x}.reshape({shape})", shape, dtype)
    while len(x.shape) > len(shape):
      d = self.randrange(len(x.shape))
      index = subscript([":"] * d + [self.randrange(x.shape[d])])
      x = self.let(f"{x}{index}", replaced(x.shape, d), dtype)
    if len(x.shape) < len(shape):
      dims, sizes = self.sample(range(len(shape)), len(x.shape)), iter(x.shape)
      spread = tuple(next(sizes) if d in dims else 1 for d in range(len(shape)))
      x = self.let(f"{x}.reshape({spread})", spread, dtype)
    cut = tuple(1 if n < m and self.chance(0.3) else min(n, m) for n, m in zip(x.shape, shape))
    if cut != x.shape:
      x = self.let(_cut(self, x, cut), cut, dtype)
    counts = tuple(1 if n == 1 else -(-m // n) for n, m in zip(x.shape, shape))
    if math.prod(counts) > 1:
      x = self.let(f"jnp.tile({x}, {counts})", map(math.prod, zip(x.shape, counts)), dtype)
      return self.fitted(x, shape, dtype)
    return x if x.shape == shape else self.let(f"jnp.broadcast_to({x}, {shape})", shape, dtype)


def _cut(w, x, shape):
  if w.chance(0.25):
    starts = (f"jnp.int32({w.index(n)})" for n in x.shape)
    return f"lax.dynamic_slice({x}, {tupled(starts)}, {shape})"
  indices = []
  for m, n in zip(shape, x.shape):
    step = w.randint(1, (n - 1) // max(1, m - 1) or 1) if w.chance(0.3) else 1
    start = w.randrange(n - (m - 1) * step)
    indices.append(f"{start}:{start + (m - 1) * step + 1}{f':{step}' * (step > 1)}")
  return f"{x}{subscript(indices)}"


# Each takes (writer, shape, dtype, depth), and returns source, or None if it cannot make that type.
PRODUCTIONS = {}


def production(weight):
  def register(write):
    PRODUCTIONS[write] = weight
    return write

  return register


@production(16)
def elementwise(w, shape, dtype, depth):
  source = w.choice([source for dtypes, source in ELEMENTWISE if dtype in dtypes])
  compared = w.dtype(NUMBERS)
  types = {"x": dtype, "y": dtype, "p": "bool", "a": compared, "b": compared}
  operands = {k: w.value(shape, t, depth) for k, t in types.items() if f"{{{k}}}" in source}
  return source.format(**operands, c=f"{dtype}({w.randint(1, 3)})")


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
  return shape and _cut(w, w.value(source, dtype, depth), shape)


@production(1)
def flip(w, shape, dtype, depth):
  return shape and f"jnp.flip({w.value(shape, dtype, depth)}, {w.randrange(len(shape))})"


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
  how = f"axis={axes}, keepdims={keep}"
  return form.format(x=w.value(source, dtype, depth), dtype=dtype, how=how)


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
