"""Keeps the source and scope of a random kernel, and picks its shapes, indices and views."""

import contextlib
import dataclasses
import math
import random

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int32", "int8", "int16", "int64", "uint8", "uint16", "uint32")
NUMBERS, BITS = FLOATS + INTEGERS, (*INTEGERS, "bool")
DTYPES = (*NUMBERS, "bool")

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

  def __init__(self, seed, semantics):
    super().__init__(seed)
    self.interpreted = semantics == "interpret"
    self.careless = self.chance(0.6)  # Whether it may read memory that nothing has written.
    self.lines, self.indent, self.names = [], 1, 0
    self.values, self.refs, self.counters, self.shapes = [], [], [], []
    self.scalars = [0]  # Prefetched, so the compiler cannot know them.
    self.large, self.x64 = self.chance(0.1 if self.interpreted else 0.25), self.chance(0.1)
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
    if self.shapes and self.chance(0.4):
      return self.choice(self.shapes)[:: self.choice((1, -1))]
    shape = ()
    for _ in range(self.choice((0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4))):
      shape = (self.size(*shape), *shape)
    self.shapes.append(shape)
    return shape

  def hidden(self, number):
    self.scalars.append(number)
    return f"s[{len(self.scalars) - 1}]"

  def slips(self, probability):
    return self.careless and self.chance(probability)

  def astray(self, index):
    """`index`, plus a zero that may be replaced, if an index out of range has a meaning."""
    return f"{index} + {self.hidden(0)}" if self.interpreted and self.chance(0.3) else index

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
      elif kind < 0.4 and not self.interpreted:  # JAX's interpreter cannot transpose a ref.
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
      picked = self.astray(f"({shift} {self.choice('+-')} {ramp}) % {n}")
      indices[d] = self.let(picked, (count,), "int32")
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
      x = self.let(sliced(self, x, cut), cut, dtype)
    counts = tuple(1 if n == 1 else -(-m // n) for n, m in zip(x.shape, shape))
    if math.prod(counts) > 1:
      x = self.let(f"jnp.tile({x}, {counts})", map(math.prod, zip(x.shape, counts)), dtype)
      return self.fitted(x, shape, dtype)
    return x if x.shape == shape else self.let(f"jnp.broadcast_to({x}, {shape})", shape, dtype)


def sliced(w, x, shape):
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
