"""Tests which index maps are known to take an array's blocks one by one."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl

from smalti.jaxlib_ext.jaxprs.grids import Tiling
from smalti.xla_spmd.kernels import index_maps


@jax.jit
def floor_divide(i, n):
  return 3 * n - i


class TilingTest(parameterized.TestCase):
  @parameterized.parameters(
    (lambda i: i, True),
    (lambda i: 0 + i * 1 // 1, True),
    (lambda i: i // 2, False),
    (lambda i: floor_divide(i, 1), False),
  )
  def test_only_the_identity_tiles(self, index, tiles):
    x, spec = jnp.ones((32, 128)), pl.BlockSpec((8, 128), lambda i: (index(i), 0))
    call = pl.pallas_call(lambda x_ref, o_ref: None, x, grid=(4,), in_specs=[spec])
    mapping = jax.make_jaxpr(call)(x).eqns[0].params["grid_mapping"].block_mappings[0]
    self.assertEqual(index_maps.tiling(mapping, 0, 4), Tiling(0, 8) if tiles else None)


if __name__ == "__main__":
  absltest.main()
