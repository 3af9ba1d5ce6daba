"""Tiles, places, relayouts and derived layouts of random layouts, against a listing in NumPy."""

import itertools
import math

import numpy as np
from absl.testing import absltest, parameterized

from smalti.mosaic import layout as L
from smalti.mosaic.layout.layout_test_util import (
  POSITION_AXES,
  folded_shape,
  list_registers,
  relayout_sources,
)

PADDING = -777
CASES = [(target, rank) for target in ("cpu", "tpu", "any") for rank in range(5)]


def pick(rng, options):
  return options[rng.integers(len(options))]


def cpu_layout(rng, rank):
  lane_dim = pick(rng, [None, *range(rank), *range(rank)])
  layout = L.simd(rank, lane_dim, pick(rng, [4, 8, 8, 16]), rng.integers(1, 4, rank))
  offsets = rng.integers(0, 20, rank) * rng.integers(2)
  return L.Layout([L.Dim(d.digits, n) for d, n in zip(layout.dims, offsets)], lanes=layout.lanes)


def tpu_layout(rng, rank):
  bitwidth = pick(rng, [32, 16, 8])
  implicit = [L.Implicit.BOTH, L.Implicit.MINOR, L.Implicit.SECOND_MINOR, L.Implicit.NONE]
  return L.tpu(
    rank,
    bitwidth,
    offsets=(pick(rng, [0, 0, 3, 7, None]), pick(rng, [0, 0, 5, 127, None])),
    implicit=pick(rng, implicit[: [1, 3, 4][min(rank, 2)]]),
    rows=pick(rng, [None, None, 8, 2, 1]),
  )


def any_layout(rng, rank):
  """Deals the digits of 2 warps, 2 sublanes and 12 lanes to dimensions, or to none."""
  low, middle, high = rng.permutation([2, 2, 3])
  digits = [
    L.Digit(L.Axis.WARP, 2),
    L.Digit(L.Axis.SUBLANE, 2),
    L.Digit(L.Axis.LANE, low),
    L.Digit(L.Axis.LANE, middle, low),
    L.Digit(L.Axis.LANE, high, low * middle),
    L.Digit(L.Axis.SLOT, 2),
    L.Digit(L.Axis.REGISTER, 2),
    L.Digit(L.Axis.REGISTER, 3),
  ]
  hands = [[] for _ in range(rank + 2)]
  for i in rng.permutation(len(digits)):
    pick(rng, hands).append(digits[i])
  dims = [L.Dim(hand, pick(rng, [0, 0, 1, 6])) for hand in hands]
  for d in range(rank - 1):
    if rng.random() < 0.15:
      dims[d] = L.Dim.folded()
  return L.Layout(dims[:rank], dims[rank:-1], warps=2, sublanes=2, lanes=12)


def samples(target, rank, count):
  """Yields (rng, a maker of layouts, shape), with few enough registers to stay quick."""
  make = {"cpu": cpu_layout, "tpu": tpu_layout, "any": any_layout}[target]
  for seed in range(count // 4 if target == "tpu" else count):
    rng = np.random.default_rng([seed, rank])
    shape = [pick(rng, [1, 2, 3, 4, 6]) for _ in range(rank)]
    if rank:
      shape[-1] = pick(rng, [1, 8, 24, 37, 128, 130])

    def layout(rng=rng, shape=shape):
      while size(layout := make(rng, rank), shape) > 150_000:
        pass
      return layout

    yield rng, layout, tuple(shape)


def size(layout, shape):
  tiles = math.prod(sum(run.count for run in runs) for runs in L.tile(layout, shape))
  return tiles * math.prod(layout.register_tile) * layout.positions


def value_for(rng, layout, shape):
  """Distinct numbers, but constant along the layout's uniform dimensions."""
  held = [1 if dim.is_uniform else n for dim, n in zip(layout.dims, shape, strict=True)]
  return np.broadcast_to(rng.permutation(math.prod(held)).reshape(held), shape)


def load(layout, x):
  tiles = list_registers(layout, x.shape)
  registers = np.full((layout.num_registers(x.shape), layout.positions), PADDING)
  registers[tiles.registers] = np.where(tiles.elements >= 0, x.ravel()[tiles.elements], PADDING)
  return registers


def contents(layout, x):
  """The distinct registers that hold something, whatever their numbering."""
  return {row.tobytes() for row in load(layout, x) if (row != PADDING).any()}


class RegistersTest(parameterized.TestCase):
  @parameterized.parameters((32, 1), (16, 2), (8, 4))
  def test_tpu_registers_pack_neighbouring_rows(self, bitwidth, packing):
    x = np.arange(3 * 40 * 200).reshape(3, 40, 200)
    rows = 8 * packing
    padded = np.pad(x, [(0, 0), (3, -43 % rows), (5, 51)], constant_values=PADDING)
    expected = padded.reshape(3, -1, 8, packing, 2, 128).transpose(0, 1, 4, 2, 5, 3)
    actual = load(L.tpu(3, bitwidth, offsets=(3, 5)), x)
    np.testing.assert_array_equal(actual, expected.reshape(-1, rows * 128))

  def test_simd_registers_form_a_register_tile(self):
    layout = L.simd(2, 0, 8, (2, 3))
    self.assertEqual((layout.lane_dim, layout.lanes, layout.register_tile), (0, 8, (2, 3)))
    x = np.arange(32 * 6).reshape(32, 6)
    expected = x.reshape(2, 2, 8, 2, 3).transpose(0, 3, 1, 4, 2).reshape(-1, 8)
    np.testing.assert_array_equal(load(layout, x), expected)

  @parameterized.parameters(CASES)
  def test_loop_form_walks_the_listed_tiles(self, target, rank):
    for _, make, shape in samples(target, rank, 20):
      layout = make()
      dims = L.tile(layout, shape)
      self.assertLessEqual(max(map(len, dims), default=0), 3)
      spans = [
        [
          slice(run.start + i * run.step + run.first, run.start + i * run.step + run.last + 1)
          for run in runs
          for i in range(run.count)
        ]
        for runs in dims
      ]
      x = np.arange(math.prod(shape)).reshape(folded_shape(layout, shape))
      tiles = list_registers(layout, shape)
      listed = np.where(tiles.is_first, tiles.elements, -1)
      listed = listed.reshape(-1, math.prod(layout.register_tile) * layout.positions)
      for box, elements in zip(itertools.product(*spans), listed, strict=True):
        self.assertEqual(x[box].ravel().tolist(), np.sort(elements[elements >= 0]).tolist())

  @parameterized.parameters(CASES)
  def test_locate_finds_every_copy(self, target, rank):
    for rng, make, shape in samples(target, rank, 20):
      layout = make()
      x = value_for(rng, layout, shape)
      registers = load(layout, x)
      index = tuple(rng.integers(n) for n in shape)
      places = layout.locate(shape, index)
      self.assertEqual(places, list(map(tuple, np.argwhere(registers == x[index]))))
      self.assertEqual(x[layout.element_at(shape, *places[-1])], x[index])
      self.assertEqual(layout.wasted_positions(shape), registers.size - len(np.unique(x)))

  @parameterized.parameters(CASES)
  def test_classification_matches_what_moves(self, target, rank):
    for _, make, shape in samples(target, rank, 60):
      old, new = make(), make()
      relayout = L.classify_relayout(old, new, shape)
      if relayout.kind == L.RelayoutKind.IMPOSSIBLE or old.lanes != new.lanes:
        continue
      sources = relayout_sources(old, new, shape)
      register, position = np.nonzero(sources >= 0)
      old_register, old_position = np.divmod(sources[register, position], old.positions)
      before = np.unravel_index(old_position, old.register_shape)
      after = list(np.unravel_index(position, new.register_shape))
      after[3] %= old.register_shape[3]  # A word may be repeated to fill a wider one.
      moved = {
        axis for axis, a, b in zip(POSITION_AXES, before, after, strict=True) if (a != b).any()
      }
      if new.register_shape[3] < old.register_shape[3]:
        moved.add(L.Axis.SLOT)  # Words are unpacked, even if the upper slots held padding.
      message = f"{old} {new} {shape}"
      if target == "any":  # Digits that do not nest, and folds, are taken to move.
        self.assertLessEqual(moved, set(relayout.moved), message)
      else:
        self.assertEqual(moved, set(relayout.moved), message)
      blends = len(set(zip(register, old_register, strict=True))) > len(set(register))
      if relayout.kind == L.RelayoutKind.FREE:
        self.assertFalse(blends, message)
      elif relayout.kind == L.RelayoutKind.SELECT and target != "any":
        self.assertTrue(blends, message)

  @parameterized.parameters(case for case in CASES if case[1])
  def test_derived_layouts_move_nothing(self, target, rank):
    reshaped = 0
    for rng, make, shape in samples(target, rank, 40):
      layout = make()
      x = value_for(rng, layout, shape)
      before = contents(layout, x)
      order = rng.permutation(rank)
      if transposed := layout.transpose(order):
        self.assertEqual(contents(transposed, x.transpose(order)), before)

      index = [rng.integers(n) for n in shape]
      positions = {position for _, position in layout.locate(shape, index)}
      if reduced := layout.reduce([0]):
        threads = {p // reduced.register_shape[3] for _, p in reduced.locate(shape[1:], index[1:])}
        self.assertLessEqual({p // layout.register_shape[3] for p in positions}, threads)
        self.assertEqual(reduced.broadcast(rank, range(1, rank)), layout.reduce([0], True))

      new_shape, rest = [], x.size
      for _ in range(rng.integers(4)):
        new_shape.append(pick(rng, [n for n in range(1, 9) if rest % n == 0]))
        rest //= new_shape[-1]
      new_shape.append(rest)
      if result := layout.reshape(shape, new_shape):
        reshaped += 1
        message = f"{layout} {shape} {result} {new_shape}"
        self.assertEqual(contents(result, x.reshape(new_shape)), before, message)
    self.assertGreater(reshaped, 0)


if __name__ == "__main__":
  absltest.main()
