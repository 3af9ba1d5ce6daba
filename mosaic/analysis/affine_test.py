"""Tests linear forms, and index maps against NumPy's own moves."""

import math
import random

import numpy as np
from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap, Linear, split_axes
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir_test_util import KernelBuilder


def _counter(low, high, dtype=dtypes.I32):
  return ir.Value(ir.Tile((), dtype), bounds=(low, high))


def _random_shape(rng, size):
  shape = []
  for _ in range(rng.randrange(4)):
    shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
    size //= shape[-1]
  return (*shape, size)


def _random_move(rng, b, x, array):
  """The same move of a tile and of a NumPy array."""
  match rng.randrange(4):
    case 0:
      order = rng.sample(range(x.rank), x.rank)
      return b.transpose(x, order), array.transpose(order)
    case 1:
      shape = (rng.randint(1, 2), *(rng.randint(1, 3) if n == 1 else n for n in x.shape))
      return b.broadcast(x, shape), np.broadcast_to(array, shape)
    case 2:
      starts = [rng.randrange(n) for n in x.shape]
      steps = [rng.choice((1, 1, 2, -1, -3)) for _ in x.shape]
      part = array[tuple(slice(start, None, step) for start, step in zip(starts, steps))]
      return b.slice(x, starts, part.shape, tuple(enumerate(steps))), part
    case _:
      shape = [n for size in x.shape for n in _random_shape(rng, size)[:: rng.choice((1, -1))]]
      shape = [n for n in shape if n > 1] or [1]
      return b.value(ops.Reshape(x), ir.Tile(tuple(shape), x.dtype)), array.reshape(shape)


def _source_indices(where):
  indices = [np.full(where.shape, start.constant) for start in where.starts]
  for index, (dim, step) in zip(np.indices(where.shape), where.axes):
    if dim is not None:
      indices[dim] += index * step
  return tuple(indices)


class LinearTest(absltest.TestCase):
  def test_looks_through_sums_and_constant_factors(self):
    b, i, j = KernelBuilder(), _counter(0, 3), _counter(1, 5)
    form = Linear.of(b.index(b.sub(b.mul(b.add(i, 2), 8), b.add(j, b.mul(4, i)))))
    self.assertEqual((form.constant, form.factor(i), form.factor(j)), (16, 4, -1))
    self.assertEqual(form.bounds, (11, 27))
    self.assertEqual(Linear.of(form.emit(b)), form)

  def test_terms_cancel(self):
    b, i = KernelBuilder(), _counter(0, 3)
    self.assertEqual(Linear.of(b.sub(b.add(i, 7), i)), Linear(7))

  def test_what_may_wrap_around_is_opaque(self):
    b, i = KernelBuilder(), _counter(0, 200)
    for value in b.mul(i, 2**30), b.convert(i, dtypes.I8), b.mul(i, i):
      self.assertEqual(Linear.of(value), Linear.atom(value))

  def test_a_chain_may_be_thousands_of_operations_long(self):
    b, x = KernelBuilder(), _counter(0, 3)
    for _ in range(2000):
      x = b.convert(b.index(x), dtypes.I32)
    self.assertEqual(Linear.of(b.mul(x, 8)).bounds, (0, 24))

  def test_multiples(self):
    form = Linear.atom(_counter(0, 3)) * 16 + 8
    self.assertEqual([n for n in range(1, 20) if form.is_multiple_of(n)], [1, 2, 4, 8])


class IndexMapTest(parameterized.TestCase):
  def test_chains_of_moves_match_numpy(self):
    rng = random.Random(0)
    for _ in range(300):
      b, shape = KernelBuilder(), _random_shape(rng, 120)
      source = array = np.arange(120).reshape(shape)
      x, where = b.load(b.operand("x", *shape)), IndexMap.identity(shape)
      for _ in range(rng.randint(1, 4)):
        moved, array = _random_move(rng, b, x, array)
        x, where = moved, where if moved is x else IndexMap.of(moved.op).then(where)
      indices = _source_indices(where)
      np.testing.assert_array_equal(source[indices], array)
      self.assertEqual(where.repeats, len(np.unique(array)) < array.size)
      for d, (index, start) in enumerate(zip(indices, where.starts)):
        self.assertEqual(
          where.reach(d), (index.min() - start.constant, index.max() - start.constant)
        )

  @parameterized.parameters(((4, 6), (24,)), ((4, 6), (6, 4)), ((2, 3, 4), (2, 12)))
  def test_a_reshape_that_merges_is_no_map(self, old, new):
    self.assertIsNone(split_axes(old, new))

  def test_regrouped_strides_exist_just_where_numpy_needs_no_copy(self):
    rng, found = random.Random(0), 0
    for _ in range(500):
      whole = np.arange(240, dtype=np.uint8).reshape(_random_shape(rng, 240))
      part = whole[tuple(slice(rng.choice((n, n, n // 2 + 1))) for n in whole.shape)]
      part = part.T if rng.random() < 0.2 else part
      new = _random_shape(rng, math.prod(part.shape))
      strides = memory.regrouped(part.shape, part.strides, new)
      self.assertEqual(strides is not None, np.shares_memory(part.reshape(new), whole))
      if strides is not None:
        view = np.lib.stride_tricks.as_strided(part, new, strides)
        np.testing.assert_array_equal(view, part.reshape(new))
        found += 1
    self.assertBetween(found, 100, 450)


if __name__ == "__main__":
  absltest.main()
