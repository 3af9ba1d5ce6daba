"""Writes random Pallas statements: stores, copies and control flow.

A statement is a function of the writer and of how deep it may nest, in `_STORES` or `_CONTROL`.
"""

from smalti.tests.cpu import random_values, random_writer
from smalti.tests.cpu.random_writer import NUMBERS, Array, subscript, tupled


class Writer(random_writer.Writer):
  def __init__(self, seed, semantics):
    super().__init__(seed, semantics)
    self.targets = []  # The refs that may be written, each as often as it should come up.

  def stored(self, ref, depth):
    """What to store. A ref named `u` holds rows that are uniform, as in attention, or nearly."""
    if not ref.source.startswith("u") or not ref.shape or self.chance(0.03):
      return self.value(ref.shape, ref.dtype, depth)
    column = self.value((*ref.shape[:-1], 1), ref.dtype, depth)
    x = self.let(f"jnp.broadcast_to({column}, {ref.shape})", ref.shape, ref.dtype)
    if ref in self.refs and ref.dtype != "bool":
      return self.let(f"jnp.maximum({ref}[...], {x})", ref.shape, ref.dtype)
    return x

  def statements(self, count, nesting):
    for _ in range(count):
      table = _STORES | (_CONTROL if nesting else {})
      self.choices(list(table), list(table.values()))[0](self, nesting - 1)

  def target(self):
    ref = self.choice(self.targets)
    return ref if ref.source.startswith("u") and self.chance(0.9) else self.view(ref)

  def condition(self):
    if self.counters and self.chance(0.6):
      counter, end = self.choice(self.counters)
      return f"{counter} {self.choice(('==', '!=', '<', '>='))} {self.randrange(end)}"
    return f"{self.hidden(self.randrange(4))} > 0" if self.chance(0.5) else self.value((), "bool")

  def types(self):
    like = (self.choice(self.refs) for _ in range(self.randrange(3)))
    return [(x.shape, x.dtype) if self.chance(0.7) else (self.shape(), self.dtype()) for x in like]

  def bind(self, types, source):
    """Names the elements of a tuple."""
    values = [Array(self.name("c"), *type) for type in types]
    self.line(f"{tupled(values)} = {source}")
    self.values += values * 3
    return values

  def results(self, types, nesting, carried=()):
    self.statements(self.randrange(3), nesting)
    if len(carried) == 2 and self.chance(0.2):  # They change places.
      return [self.fitted(x, *type) for x, type in zip(carried[::-1], types)]
    results = [self.value(*type, 2) for type in types]
    for i, x in enumerate(carried):
      if x.dtype in NUMBERS and self.chance(0.6):
        term = random_values.dot(self, x.shape, x.dtype, 1) if self.chance(0.3) else None
        results[i] = self.let(f"{x} + {term or results[i]}", x.shape, x.dtype)
    return results


def _sum_sign(ref):
  return "^" if ref.dtype == "bool" else "+"


def _store(w, nesting):
  ref = w.target()
  w.line(f"{ref}[...] = {w.stored(ref, 3)}")


def _accumulate(w, nesting):
  ref = w.target()
  term = w.chance(0.5) and random_values.dot(w, ref.shape, ref.dtype, 1)
  w.line(f"{ref}[...] {_sum_sign(ref)}= {term or w.stored(ref, 2)}")


def _move_within(w, nesting):
  """Stores to a ref what another window of it holds."""
  ref = w.target()
  sizes = [w.choice((n, max(1, n - 1), w.part(n))) for n in ref.shape]
  source, target = (subscript(map(w.span, sizes, ref.shape)) for _ in range(2))
  x = w.let(f"{ref}{source}", sizes, ref.dtype)
  if w.chance(0.4):
    x = w.fitted(w.let(f"{x}.T", sizes[::-1], x.dtype), x.shape, x.dtype)
  w.line(f"{ref}{target} = {x}")


def _masked_store(w, nesting):
  ref = w.target()
  if w.interpreted:  # JAX's interpreter takes one indexer at most, and no stride.
    ref = w.choice(w.targets)
    if ".at" in ref.source:  # Through two, it would write the whole array.
      w.line(f"{ref}[...] = {w.stored(ref, 2)}")
      return
    sizes = tuple(map(w.part, ref.shape))
    spans = (f"pl.ds({w.index(n - m + 1)}, {m})" for m, n in zip(sizes, ref.shape))
    ref = Array(f"{ref}.at{subscript(spans)}", sizes, ref.dtype)
  w.line(f"pltpu.store({ref}, {w.stored(ref, 2)}, mask={w.value(ref.shape, 'bool', 2)})")


def _scatter(w, nesting):
  ref = w.target()
  index, shape = w.picks(ref) if ref.shape else ("[...]", ())
  w.line(f"{ref}{index} = {w.value(shape, ref.dtype, 2)}")


def _swap(w, nesting):
  ref = w.target()
  w.let(f"jax.ref.swap({ref}, ..., {w.stored(ref, 2)})", ref.shape, ref.dtype)


def _copy(w, nesting):
  target = w.target()
  ref, body = Array(w.name("t"), target.shape, target.dtype), w.name("f")
  with w.block(f"def {body}({ref}):"):
    if not w.slips(0.2):
      w.line(f"pltpu.sync_copy({target}, {ref})")
    w.refs += [ref] * 3
    part = w.view(ref)
    w.line(f"{part}[...] = {w.stored(part, 2)}")
    w.line(f"pltpu.sync_copy({ref}, {target})")
  w.line(f"pl.run_scoped({body}, pltpu.VMEM({ref.shape}, {ref.dtype}))")


def _keep(w, nesting):
  """Loads what a later statement may use after this ref has changed."""
  ref = w.target()
  w.values += [w.let(f"{ref}[...]", ref.shape, ref.dtype)] * 3


def _read_astray(w, nesting):
  """Loads a window that may overhang its buffer on any side."""
  ref = w.choice(w.refs)
  if ref.shape and ".at" not in ref.source and not w.interpreted:
    sizes = tuple(map(w.part, ref.shape))
    starts = (w.hidden(w.randint(-m, n) * w.chance(0.6)) for m, n in zip(sizes, ref.shape))
    window = subscript(f"pl.ds({start}, {m})" for start, m in zip(starts, sizes))
    w.values += [w.let(f"{ref}{window}", sizes, ref.dtype)] * 3


def _when(w, nesting):
  with w.block(f"@pl.when({w.condition()})", "def _():"):
    w.statements(w.randint(1, 2), nesting)
    w.line("return")


def _branch(w, nesting):
  types, names = w.types(), [w.name("f") for _ in range(w.choice((2, 2, 3)))]
  for name in names:
    with w.block(f"def {name}():"):
      w.line(f"return {tupled(w.results(types, nesting))}")
  if len(names) == 2:
    w.bind(types, f"lax.cond({w.condition()}, {', '.join(names)})")
  else:
    w.bind(types, f"lax.switch({w.index(5)} - 1, {tupled(names)})")


def _loop(w, nesting):
  types, body, i, count = w.types(), w.name("f"), w.name("j"), w.randint(1, 4)
  ref = w.target()
  before = w.chance(0.4) and w.let(f"{ref}[...]", ref.shape, ref.dtype)
  with w.block(f"def {body}({i}, carry):"):
    if before:  # Later trips must still see what the ref held before the first.
      w.line(f"{ref}[...] {_sum_sign(ref)}= {before}")
    w.counters += [(i, count)] * 2
    w.line(f"return {tupled(w.results(types, nesting, w.bind(types, 'carry')))}")
  inits = tupled(w.value(*type, 1) for type in types)
  start, stop = w.choice((0, 0, 0, 1)), w.choice((count, count, w.index(count + 1)))
  if w.chance(0.3):  # Unrolled by Python.
    step = f"lambda carry, j: {body}(int32(j), carry)"
    w.bind(types, f"reduce({step}, range({start}, {count}), {inits})")
  elif w.chance(0.75):
    bounds = f"int32({start}), " + (f"int32({stop})" if str(stop).isdigit() else stop)
    w.bind(types, f"lax.fori_loop({bounds}, {body}, {inits})")
  else:
    test, step = f"lambda c: c[0] < {stop}", f"lambda c: (c[0] + 1, *{body}(c[0], c[1:]))"
    w.bind(types, f"lax.while_loop({test}, {step}, (int32({start}), *{inits}))[1:]")


def _scan(w, nesting):
  types, body, count = w.types(), w.name("f"), w.randint(1, 4)
  row, out = (Array(w.name("r"), w.shape()[-2:], w.dtype()) for _ in range(2))
  with w.block(f"def {body}(carry, {row}):"):
    w.values += [row] * 3
    carry = tupled(w.results(types, nesting, w.bind(types, "carry")))
    w.line(f"return {carry}, {w.value(out.shape, out.dtype, 2)}")
  inits, rows = tupled(w.value(*type, 1) for type in types), w.value((count, *row.shape), row.dtype)
  w.line(f"{out} = lax.scan({body}, {inits}, {rows}, reverse={w.chance(0.3)})")
  w.bind(types, f"{out}[0]")
  w.values += [w.let(f"{out}[1]", (count, *out.shape), out.dtype)] * 3


def _scoped(w, nesting):
  ref, body, types = Array(w.name("t"), w.shape(), w.dtype()), w.name("f"), w.types()
  with w.block(f"def {body}({ref}):"):
    first = w.view(ref) if w.slips(0.5) else ref
    w.line(f"{first}[...] = {w.stored(first, 2)}")
    w.refs += [ref] * 3
    w.targets.append(ref)
    w.line(f"return {tupled(w.results(types, nesting))}")
    w.targets.remove(ref)
  w.bind(types, f"pl.run_scoped({body}, pltpu.VMEM({ref.shape}, {ref.dtype}))")


# Statements, and how often each comes up.
_STORES = {
  _store: 6,
  _accumulate: 4,
  _move_within: 2,
  _masked_store: 2,
  _scatter: 1,
  _swap: 1,
  _copy: 1,
  _keep: 3,
  _read_astray: 2,
}
_CONTROL = {_when: 2, _branch: 1, _loop: 3, _scan: 1, _scoped: 1}
