"""Writes a random `pallas_call` that has one right result: its grid, blocks and data."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from smalti.tests.cpu import random_statements, random_values
from smalti.tests.cpu.random_writer import FLOATS, Array, subscript, tupled

# What a kernel is run as: with no chip, under a virtual TPU, or with `interpret=True`.
SEMANTICS = ("cpu", "tpu", "interpret")


@dataclasses.dataclass(frozen=True)
class Program:
  """Source that defines `call`, and the arguments to call it with."""

  lines: tuple[str, ...]
  body: range  # The lines that can go.
  args: tuple[np.ndarray, ...]
  x64: bool
  semantics: str  # One of `SEMANTICS`.
  # For `interpret=True`: what takes the place of the first argument, with indices out of range.
  stray_scalars: np.ndarray

  def __str__(self):
    args = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.args[1:])
    return "\n".join([*self.lines, f"# Takes s = {self.stray_scalars.tolist()}, {args}", ""])


@dataclasses.dataclass(frozen=True)
class _Operand:
  name: str
  ref: Array  # This step's block.
  shape: tuple[int, ...]
  spec: str
  axes: frozenset[int]  # Those of the grid that move its block.
  limits: tuple[str | None, ...]  # For each dimension that may overhang, how much of it is inside.


class _Writer(random_statements.Writer):
  def __init__(self, seed, semantics):
    super().__init__(seed, semantics)
    rank = self.choice((0, 1, 1, 2, 2, 3))
    self.grid = tuple(self.choice((1, 2, 2, 3, 4)[: 4 if self.large else 5]) for _ in range(rank))
    self.counters = [(f"i{axis}", n) for axis, n in enumerate(self.grid)]

  def operand(self, name, axes, *, revisits, may_be_direct=True):
    """A block that each of `axes` moves. Unless it `revisits`, each step has a block of its own."""
    sizes = list(max(self.shape(), self.shape(), key=math.prod))
    while self.large and math.prod(sizes) * math.prod(self.grid) > 500_000:
      sizes.remove(min(sizes))
    walkers = [None] * len(sizes)
    for axis in axes:
      still = [d for d, walker in enumerate(walkers) if walker is None]
      if still and self.chance(0.75):
        walkers[self.choice(still)] = axis
      else:
        d = self.randint(0, len(sizes))
        sizes[d:d], walkers[d:d] = [None], [axis]
    shape, indices, limits = [], [], []
    for size, axis in zip(sizes, walkers):
      count = self.grid[axis] if axis is not None else 1 + (revisits and self.chance(0.15))
      index = str(count - 1) if axis is None else self._block_index(axis, revisits)
      index = self.astray(index)
      overhang = self.randrange(size) if size and self.chance(0.2) else 0
      shape.append((count + self.slips(0.05)) * (size or 1) - overhang)
      indices.append(index)
      limits += [f"{shape[-1]} - ({index}) * {size}" if overhang else None] * bool(size)
    ref = Array(name, tuple(filter(None, sizes)), self.dtype())
    spec = self._spec(sizes, indices)
    if may_be_direct and not any(limits) and self.chance(0.15):  # The kernel finds its own block.
      window = (f"pl.ds(({i}) * {n}, {n})" if n else i for i, n in zip(indices, sizes))
      ref = dataclasses.replace(ref, source=f"{name}.at{subscript(window)}")
      spec = "pl.BlockSpec(memory_space=pl.ANY)"
    return _Operand(name, ref, tuple(shape), spec, frozenset(axes), tuple(limits))

  def record(self, name, x):
    """An output with a block like `x` for each step."""
    axes = range(len(self.grid))
    indices = [*(f"i{axis}" for axis in axes), *[0] * len(x.shape)]
    spec = self._spec([*[None] * len(axes), *x.shape], indices)
    ref = Array(name, x.shape, x.dtype)
    return _Operand(name, ref, self.grid + x.shape, spec, frozenset(axes), ())

  def _spec(self, sizes, indices):
    parameters = ", ".join([*(f"i{axis}" for axis in range(len(self.grid))), "s"])
    return f"pl.BlockSpec({tuple(sizes)}, lambda {parameters}: {tupled(indices)})"

  def _block_index(self, axis, revisits):
    i, n = f"i{axis}", self.grid[axis]
    if self.chance(0.15):
      self.scalars += self.choices(range(n), k=n) if revisits else self.sample(range(n), n)
      return f"s[{len(self.scalars) - n} + {i}]"
    return self.choice([i] * 6 + [f"{n - 1} - {i}", f"({i} + 1) % {n}"] + [f"{i} // 2"] * revisits)

  def some_axes(self):
    return [axis for axis in range(len(self.grid)) if self.chance(0.75)]

  def leading_axes(self):
    return range(self.choice([len(self.grid), self.randint(0, len(self.grid))]))

  def admit(self, operand):
    """Lets the kernel read an input. A careful one masks the padding of its edge blocks."""
    ref = operand.ref
    inside = [
      f"(lax.broadcasted_iota(int32, {ref.shape}, {d}) < {limit})"
      for d, limit in enumerate(operand.limits)
      if limit
    ]
    written = self.chance(0.3 if self.interpreted else 0.15)
    if inside and not self.slips(0.7):
      source = f"jnp.where({' & '.join(inside)}, {ref}[...], {ref.dtype}(0))"
      clean = self.let(source, ref.shape, ref.dtype)
      if not written:
        return
      self.line(f"{ref}[...] = {clean}")
    self.refs.append(ref)
    self.targets += [ref] * written

  def initialize(self, ref, moved_by):
    """Fills `ref` at each step, or where the axes after all that it is `moved_by` start over."""
    first = self.randint(0 if self.slips(0.2) else max(moved_by, default=-1) + 1, len(self.grid))
    steps = [self.choice((n - 1, self.randrange(n))) * self.slips(0.3) for n in self.grid]
    starting = " & ".join(f"(i{a} == {steps[a]})" for a in range(first, len(self.grid)))
    if self.slips(0.15):
      pass
    elif starting:
      with self.block(f"@pl.when({starting})", "def _():"):
        self._fill(ref)
    else:
      self._fill(ref)
    self.refs.append(ref)
    self.targets += [ref] * 3

  def _fill(self, ref):
    kind = self.random()
    if ref.shape and kind < 0.15:
      row = self.name("j")
      with self.block(f"def {(body := self.name('f'))}({row}, _):"):
        self.counters.append((row, ref.shape[0]))
        self.line(f"{ref}[{row}] = {self.value(ref.shape[1:], ref.dtype, 1)}")
        self.line("return ()")
      self.line(f"lax.fori_loop(int32(0), int32({ref.shape[0] - self.slips(0.3)}), {body}, ())")
    elif ref.shape and kind < 0.3 and ref.shape[-1] > 1:
      *rows, n = ref.shape
      middle = self.part(n - 1)
      for start, end in [(middle, n), (0, middle)][self.slips(0.3) :]:
        self.line(f"{ref}[..., {start}:{end}] = {self.value((*rows, end - start), ref.dtype, 1)}")
    else:
      self.line(f"{ref}[...] = {self.stored(ref, 2)}")


def _data(rng, shape, dtype, special):
  if dtype == "bool":
    return rng.random(shape) < np.array(0.5)
  x = np.asarray(rng.integers(-4, 5, shape)).astype(jnp.dtype(dtype))
  if special:
    limits = None if dtype in FLOATS else np.iinfo(dtype)
    rare = (limits.min, limits.max) if limits else (np.nan, np.inf, -np.inf, -0.0)
    for number in rare:
      x.flat[rng.integers(x.size)] = number
  return x


def _operands(w):
  """The inputs, the outputs, and the aliases among them."""
  inputs = [w.operand(f"x{i}", w.some_axes(), revisits=True) for i in range(w.randint(1, 3))]
  outputs = [
    w.operand(f"o{i}", w.some_axes() if w.chance(0.2) else w.leading_axes(), revisits=w.slips(0.2))
    for i in range(w.randint(1, 2))
  ]
  if not w.chance(0.5 if w.interpreted else 0.25):
    return inputs, outputs, {}
  if not w.interpreted:  # A block that came up again later would race with its own write-back.
    inputs[0] = w.operand("x0", w.leading_axes(), revisits=False, may_be_direct=False)
  ref = dataclasses.replace(inputs[0].ref, source=inputs[0].ref.source.replace("x0", "o0"))
  outputs[0] = dataclasses.replace(inputs[0], name="o0", ref=ref)
  return inputs, outputs, {1: 0}


def _prologue(w, inputs, outputs, scratch):
  for axis in range(len(w.grid)):
    w.line(f"i{axis} = pl.program_id({axis})")
  for operand in inputs:
    w.admit(operand)
  for ref in scratch:
    w.initialize(ref, w.leading_axes())
  for operand in outputs:
    w.initialize(operand.ref, operand.axes)


def _body(w, outputs, scratch):
  """Later stores hide much, so scratch and some values are recorded in further `outputs`."""
  w.statements(w.randint(0, 5), nesting=2)
  if w.large and w.chance(0.5):  # Few of the dots so far have been large in every dimension.
    rows, dtype = max(w.size(8), w.size(8)), w.choice(("float32", "float32", "int32"))
    shape = rows, max(w.size(rows), w.size(rows))
    w.bind([(shape, dtype)], tupled([random_values.dot(w, shape, dtype, 1)]))
  carried = list(dict.fromkeys(x for x in w.values if x.source.startswith("c")))
  recorded = [ref for ref in scratch if w.chance(0.8)]
  for x in [*recorded, *carried[-3:], *w.sample(w.values, min(len(w.values), w.randrange(3)))]:
    if math.prod(x.shape) * math.prod(w.grid) < 1_000_000:
      outputs.append(w.record(f"o{len(outputs)}", x))
      w.line(f"{outputs[-1].ref}[...] = {x}{'[...]' * (x in scratch)}  # Needed.")


def _call(w, inputs, outputs, scratch, aliases):
  grid = tupled(f"jnp.int32({n})" if w.chance(0.1) else n for n in w.grid)  # Some are dynamic.
  shapes = (f"jax.ShapeDtypeStruct({x.shape}, {x.ref.dtype})" for x in outputs)
  return [
    "spec = pltpu.PrefetchScalarGridSpec(",
    f"  num_scalar_prefetch=1, grid={grid},",
    f"  in_specs={tupled(x.spec for x in inputs)},",
    f"  out_specs={tupled(x.spec for x in outputs)},",
    f"  scratch_shapes={tupled(f'pltpu.VMEM({x.shape}, {x.dtype})' for x in scratch)},",
    ")",
    f"out = {tupled(shapes)}",
    f"options = dict(input_output_aliases={aliases}, interpret={w.interpreted})",
    "call = pl.pallas_call(kernel, out, grid_spec=spec, **options)",
  ]


def program(seed, semantics):
  w = _Writer(seed, semantics)
  inputs, outputs, aliases = _operands(w)
  scratch = [Array(w.name(w.choice("ttu")), w.shape(), w.dtype()) for _ in range(w.randrange(3))]
  _prologue(w, inputs, outputs, scratch)
  _body(w, outputs, scratch)
  refs = [*(x.name for x in inputs + outputs), *scratch]
  kernel = [f"def kernel(s, {', '.join(map(str, refs))}):", *(w.lines or ["  pass"])]
  lines = (*kernel, *_call(w, inputs, outputs, scratch, aliases))
  rng, special = np.random.default_rng(w.getrandbits(64)), w.chance(0.3)
  args = [np.asarray(_data(rng, x.shape, x.ref.dtype, special)) for x in inputs]
  scalars = np.array(w.scalars, np.int32)
  shifts = [w.choice((-40, -5, -2, -1, 1, 2, 7)) * w.chance(0.4) * w.interpreted for _ in scalars]
  body = range(1, len(kernel))
  return Program(lines, body, (scalars, *args), w.x64, semantics, scalars + np.int32(shifts))
