"""Operations that move or combine elements: broadcasts, reshapes, reductions and dots."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from smalti.tests import harness
from smalti.tests.kernels import assert_matches_xla, check, ramp, sample

f32, bf16, i32 = np.float32, jnp.bfloat16, np.int32

# A function, and the shapes of its operands.
_MOVES = {
  "broadcast_a_scalar": (lambda x: jnp.full((16, 128), x.max()), (5,)),
  "broadcast_a_row": (lambda x: jnp.broadcast_to(x, (3, 16, 128)), (1, 128)),
  "broadcast_a_column": (lambda x, y: x - y, (16, 1), (16, 256)),
  "mask_to_column": (lambda i: jnp.where((i > 20)[:, None], 1.0, jnp.zeros((40, 24))), (40,)),
  "iota": (lambda x: x + lax.broadcasted_iota(i32, x.shape, 1).astype(x.dtype), (2, 16, 128)),
  "transpose": (lambda x: x.T, (136, 260)),
  "swap_leading_dimensions": (lambda x: x.swapaxes(0, 1), (8, 16, 128)),
  "merge_odd_dimensions": (lambda x: x.reshape(21, 128), (1, 3, 7, 1, 128)),
  "split_rows": (lambda x: x.reshape(4, 8, 128)[1], (32, 128)),
  "slice": (lambda x: x[3:12, 100:200], (16, 256)),
  "concatenate_rows": (lambda x, y: jnp.concatenate([x, y, x]), (8, 128), (16, 128)),
  "concatenate_columns": (lambda x, y: jnp.concatenate([x, -y], 1), (8, 128), (8, 256)),
  "split": (lambda x: jnp.subtract(*jnp.split(x, 2, 1)[::-1]), (8, 256)),
  "stack": (lambda x: jnp.stack([x, -x]), (8, 128)),
  "sum_with_a_tile": (lambda x, y: (x - jnp.tile(y, 3)).sum(1, keepdims=True), (8, 384), (8, 128)),
  "tile": (lambda x: jnp.tile(x, (2, 3)), (8, 128)),
}
_MOVES_OFF_THE_CHIP = {
  "rank_0": (lambda x: x[None, None].reshape(()) + 1, ()),
  "rank_5": (lambda x: x.transpose(4, 2, 0, 3, 1), (2, 3, 5, 7, 9)),
  "reshape_across_dimensions": (lambda x: x.T.reshape(15, 14), (6, 35)),
  "reshape_in_another_order": (lambda x: lax.reshape(x, (35, 6), (1, 0)), (6, 35)),
  "reverse_with_a_stride": (lambda x: x[::-2, 30:2:-3], (9, 35)),
  "dynamic_slice_clamps": (
    lambda x: lax.dynamic_slice(x, (x[1, 0].astype(i32), 2), (2, 3)),
    (4, 9),
  ),
  "dynamic_update": (
    lambda x: lax.dynamic_update_slice(x, -x[:2, :3], (1, x[0, 2].astype(i32))),
    (4, 9),
  ),
  "empty_pieces": (lambda x: jnp.concatenate([x[:0], x, x[:, :0].sum(1, keepdims=True).T]), (4, 4)),
}
# The shapes of the operands, and `einsum`'s subscripts.
_DOTS = {
  "plain": ((16, 256), (256, 128), "mk,kn->mn"),
  "right_transposed": ((16, 128), (256, 128), "mk,nk->mn"),
  "left_transposed": ((128, 16), (128, 128), "km,kn->mn"),
  "batched": ((2, 16, 128), (2, 128, 128), "bmk,bkn->bmn"),
  "in_many_pieces": ((9, 1100), (1100, 700), "mk,kn->mn"),
}
_DOTS_OFF_THE_CHIP = {
  "one_row_by_a_large_matrix": ((1, 203), (203, 128), "mk,kn->mn"),
  "few_rows_by_a_large_matrix": ((2, 7, 203), (2, 203, 64), "bmk,bkn->bmn"),
  "large_and_stored_by_columns": ((150, 131), (150, 70), "km,kn->mn"),
  "vectors": ((37,), (37,), "k,k->"),
  "matrix_and_vector": ((5, 37), (37,), "mk,k->m"),
  "outer": ((5,), (37,), "m,n->mn"),
  "scattered_dimensions": ((3, 2, 5, 4, 7), (4, 6, 3, 2), "kbmlp,lnkb->bmpn"),
  "nothing_to_sum": ((5, 0), (0, 3), "mk,kn->mn"),
}


def _named(table):
  return parameterized.named_parameters((name, *row) for name, row in table.items())


class MoveTest(harness.TpuTestCase):
  @_named(_MOVES)
  def test_move(self, function, *shapes):
    assert_matches_xla(function, *(ramp(*shape) for shape in shapes))

  @_named(_MOVES_OFF_THE_CHIP)
  @harness.virtual_only
  def test_move_off_the_chip(self, function, *shapes):
    assert_matches_xla(function, *(ramp(*shape) for shape in shapes))

  @parameterized.parameters(bf16, np.int8, np.bool_)
  def test_narrow_types(self, dtype):
    assert_matches_xla(lambda x: jnp.concatenate([x, x[:32]]), sample((64, 128), dtype))


class ReductionTest(harness.TpuTestCase):
  @parameterized.product(reduce=(jnp.sum, jnp.max, jnp.argmin), axis=(0, 1))
  def test_along_an_axis(self, reduce, axis):
    assert_matches_xla(lambda x: reduce(x, axis, keepdims=True), sample((24, 200)))

  @parameterized.parameters((jnp.sum, i32), (jnp.min, bf16), (jnp.any, bool), (jnp.all, bool))
  def test_of_everything(self, reduce, dtype):
    assert_matches_xla(lambda x: jnp.full((8, 128), reduce(x)), sample((24, 200), dtype))

  @parameterized.parameters(jnp.max, jnp.min, jnp.sum)
  def test_nan_and_infinities(self, reduce):
    x = sample((8, 131))
    x[0, 130], x[1, 0], x[2], x[3, :2] = np.nan, np.nan, -np.inf, (np.inf, -np.inf)
    assert_matches_xla(lambda x: reduce(x, 1, keepdims=True), x)

  @harness.virtual_only
  def test_narrow_floats_accumulate_in_float32(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = lax.reduce_sum(x_ref[...], (0,))

    check(kernel, [np.ones((8192, 3), bf16)], np.full(3, 8192, bf16))


class DotTest(harness.TpuTestCase):
  def _check_dot(self, lhs, rhs, subscripts, given=f32, wanted=f32):
    dot = lambda a, b: jnp.einsum(subscripts, a, b, preferred_element_type=wanted)
    assert_matches_xla(dot, sample(lhs, given), sample(rhs, given, seed=1))

  @_named(_DOTS)
  def test_dot(self, *case):
    self._check_dot(*case)

  @_named(_DOTS_OFF_THE_CHIP)
  @harness.virtual_only
  def test_dot_off_the_chip(self, *case):
    self._check_dot(*case)

  @parameterized.parameters((bf16, f32), (np.int8, i32))
  def test_narrow_operands(self, given, wanted):
    self._check_dot((32, 1024), (1024, 128), "mk,kn->mn", given, wanted)


if __name__ == "__main__":
  absltest.main()
