"""Our maps from threads to elements, against those of JAX's Mosaic GPU layouts."""

import operator
import types
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental.mosaic.gpu import fragmented_array as fa
from jax.experimental.mosaic.gpu import tcgen05

from smalti.mosaic import layout as L
from smalti.mosaic.layout import layout_test_util

NAMED = {
  "WGMMA_LAYOUT": L.wgmma(),
  "WGMMA_ROW_LAYOUT": L.wgmma().reduce([1]),
  "WGMMA_COL_LAYOUT": L.wgmma().reduce([0]),
  "WGMMA_TRANSPOSED_LAYOUT": layout_test_util.WGMMA_TRANSPOSED,
  "TCGEN05_LAYOUT": layout_test_util.TCGEN05,
  "TCGEN05_ROW_LAYOUT": layout_test_util.TCGEN05.reduce([1]),
  "TCGEN05_COL_LAYOUT": layout_test_util.TCGEN05.reduce([0]),
  "TCGEN05_TRANSPOSED_LAYOUT": layout_test_util.TCGEN05_TRANSPOSED,
  "TMEM_NATIVE_LAYOUT": layout_test_util.TMEM_NATIVE,
}
TILED = {name: value for name, value in vars(fa).items() if isinstance(value, fa.TiledLayout)}
TILED["m64_collective"] = tcgen05.fa_m64_collective_layout(48)


class Threads(np.ndarray):
  """A number for each thread, in place of an MLIR value."""

  type = mock.ANY


def jax_first_elements(layout, shape):
  """Registers by threads: the flat index at which each thread's vector starts.

  JAX emits this map as index arithmetic, which runs here on NumPy in place of MLIR.
  """
  threads = np.arange(128).view(Threads)
  arith = types.SimpleNamespace(
    addi=operator.add,
    muli=operator.mul,
    divui=operator.floordiv,
    remui=operator.mod,
    constant=lambda _, value: value,
    index_castui=lambda _, value: value,
  )
  shared = {"arith": arith, "ir": mock.MagicMock(), "c": lambda value, _: value}
  with (
    mock.patch.multiple(fa, gpu=mock.Mock(thread_id=lambda _: threads), **shared),
    mock.patch.multiple(fa.utils, thread_idx=lambda: threads, **shared),
  ):
    firsts = [np.ravel_multi_index(index, shape) for index in layout.thread_idxs(shape)]
  return np.array([np.broadcast_to(first, threads.shape) for first in firsts])


def convert(layout):
  def dims(entries):
    return [d if isinstance(d, int) else d.times for d in entries]

  tiles = layout.tiling.tiles
  warps, lanes = dims(layout.warp_dims), dims(layout.lane_dims)
  return L.tiled(len(tiles[0]), tiles, warps, lanes, layout.vector_dim)


class LayoutMapsTest(parameterized.TestCase):
  def assert_same_map(self, ours, theirs, shape, vector, stride):
    expected = jax_first_elements(theirs, shape)[..., None] + stride * np.arange(vector)
    actual = layout_test_util.list_registers(ours, shape).elements.reshape(-1, 128, vector)
    # The two may number a thread's registers differently.
    self.assertCountEqual(actual.tolist(), expected.tolist())

  def assert_same_tiled_map(self, ours, theirs):
    shape = tuple(n * (3 - d) for d, n in enumerate(theirs.base_tile_shape))
    strides = theirs.tiling.tile_strides(tuple(fa.utils.get_contiguous_strides(shape)))
    self.assert_same_map(ours, theirs, shape, theirs.vector_length, strides[theirs.vector_dim])

  @parameterized.parameters(*NAMED)
  def test_named(self, name):
    self.assert_same_tiled_map(NAMED[name], TILED[name])
    self.assertEqual(convert(TILED[name]), NAMED[name])

  @parameterized.parameters(*TILED)
  def test_tiled_and_its_reductions(self, name):
    theirs = TILED[name]
    ours = convert(theirs)
    self.assert_same_tiled_map(ours, theirs)
    if ours.rank == 2:
      for dim in (0, 1):
        self.assert_same_tiled_map(ours.reduce([dim]), theirs.reduce([dim]))

  @parameterized.parameters(
    ((512,), 4), ((128, 128), 4), ((192, 40), 2), ((192, 40), 4), ((3, 8, 1, 48), 1), ((5, 384), 3)
  )
  def test_strided(self, shape, vector):
    theirs = fa.WGStridedFragLayout(shape, vector)
    self.assert_same_map(L.strided(shape, vector), theirs, shape, vector, 1)

  def test_splat(self):
    shape = (64, 24)
    registers = np.prod(fa.WGSplatFragLayout(shape).registers_shape(shape))
    self.assertEqual(L.splat(2).num_registers(shape), registers)
    self.assertEqual(L.splat(2).locate(shape, (5, 7)), [(0, thread) for thread in range(128)])


if __name__ == "__main__":
  absltest.main()
