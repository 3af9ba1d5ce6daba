"""Dots whose parts are skipped, whose panels are kept, or that threads share, against NumPy.

The operands are small whole numbers, so that every order of summation gives the same.
"""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl

from smalti.mosaic.cpu.passes import fuse_epilogues, keep_panels, skip_masked
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, in_kernel, like, sample

os.environ["SMALTI_CACHE_DIR"] = "off"  # Some tests watch the compiler, or change its thresholds.

_HUGE = np.float32(-2e38)


def _whole(*shape, seed=0):
  return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


_MASKS = {
  "causal": lambda i, j: j <= i,
  "anticausal": lambda i, j: j >= i + 5,
  "window": lambda i, j: abs(i - j) < 9,
  "single_elements": lambda i, j: (i % 23 == 7) & (j % 37 == 16),
  "nothing": lambda i, j: i < 0,
}
_USES = {
  "select": lambda np, s, mask, v: np.where(~mask, 5, s),
  "add": lambda np, s, mask, v: s * 2 + np.where(mask, np.float32(0), _HUGE),
  "multiply": lambda np, s, mask, v: ((s - 1) * np.where(mask, np.float32(2), 0)) @ v,
}


@harness.virtual_only
class MaskedResultsTest(harness.TpuTestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(mock.patch.object(skip_masked, "_WORTH_COMPILING", 0))
    self.enter_context(np.errstate(all="ignore"))

  @parameterized.product(use=list(_USES), shape=[(128, 64, 128), (101, 600, 299)])
  def test_any_mask_and_any_operands(self, use, shape):
    m, k, n = shape

    def function(q, w, mask, v, np=jnp):
      return _USES[use](np, q @ w, mask != 0, v)

    run, v = jax.jit(in_kernel(function)), _whole(n, 8, seed=2)
    with mock.patch.object(skip_masked, "_cells", wraps=skip_masked._cells) as skipped:
      for name, keeps in _MASKS.items():
        mask = np.fromfunction(keeps, (m, n)).astype(np.int32)
        for odd in 1, 2.0**126, np.inf, np.nan:
          for side in range(2):
            q, w = _whole(m, k), _whole(k, n, seed=1)
            if use == "multiply" and odd == 2.0**126:
              continue  # Its second dot would round.
            q[:, 3], w[3] = 1, 1
            (q[:, 3], w[3])[side][[0, -1]] = odd
            with self.subTest(mask=name, odd=odd, side=side):
              assert_equal(run(q, w, mask, v), function(q, w, mask, v, np).astype(np.float32))
    skipped.assert_called_once()

  def test_two_dots_under_one_mask(self):
    def function(a, b, np=jnp):
      mask = np.arange(128) <= np.arange(128)[:, None]
      return np.where(mask.T, np.where(mask, a @ b + b @ a, a @ a), b @ b)

    a, b = _whole(128, 128), _whole(128, 128, seed=1)
    assert_equal(in_kernel(function)(a, b), function(a, b, np))


def _accumulate(x_ref, w_ref, o_ref):
  total = jnp.where(pl.program_id(2) == 0, 0, o_ref[...])
  o_ref[...] = total + x_ref[...] @ (w_ref[...] + pl.program_id(0))


@harness.virtual_only
class KeptPanelsTest(harness.TpuTestCase):
  @parameterized.product(
    room=[16 << 10, 1 << 20],
    where=[
      lambda h, i, k: k,
      lambda h, i, k: (h + k) % 4,
      lambda h, i, k: jnp.where(k <= i, k, 3 - k),
      lambda h, i, k: i // 3,
    ],
  )
  def test_each_step_gets_its_own_block_of_each_call(self, room, where):
    self.enter_context(mock.patch.object(keep_panels, "_ROOM_BYTES", room))
    x, rows = _whole(3, 8, 64, 64), pl.BlockSpec((None, None, 64, 64), lambda h, i, k: (h, i, 0, 0))
    weights = pl.BlockSpec((None, 64, 64), lambda *ids: (where(*ids), 0, 0))
    options = {"grid": (3, 8, 4), "in_specs": [rows, weights], "out_specs": rows}
    run = jax.jit(pl.pallas_call(_accumulate, like(x), name=f"room_{room}", **options))
    with mock.patch.object(keep_panels, "_zeros", wraps=keep_panels._zeros) as kept:
      for seed in 1, 2:
        w, want = _whole(4, 64, 64, seed=seed), np.zeros_like(x)
        for h, i, k in np.ndindex(3, 8, 4):
          want[h, i] += x[h, i] @ (w[int(where(h, i, k))] + h)
        assert_equal(run(x, w), want)
    kept.assert_called_once()


class SharedProductsTest(harness.TpuTestCase):
  @parameterized.product(shape=[(256, 1100, 700), (13, 256, 4096)], turned=[False, True])
  def test_a_dot_in_many_pieces(self, shape, turned):
    m, k, n = shape
    x, w = _whole(k, m) if turned else _whole(m, k), _whole(k, n, seed=1)
    function = lambda x, w: (x.T if turned else x) @ (2 * w)
    assert_equal(in_kernel(function)(x, w), function(x, w))

  def test_a_batch(self):
    x, w = _whole(40, 24, 64), _whole(40, 64, 48, seed=1)
    assert_equal(in_kernel(jnp.matmul)(x, w), x @ w)


_EPILOGUES = {
  "scaled": lambda np, p, y: y * y[:, :1] + p * y[:1],
  "by_position": lambda np, p, y: np.where(np.arange(y.shape[1]) > y, p, -y),
  "narrowed": lambda np, p, y: np.maximum(p, y).astype("int16"),
}


@harness.virtual_only
class EpiloguesTest(harness.TpuTestCase):
  @parameterized.product(
    name=list(_EPILOGUES),
    case=[
      (29, 40, 75, "float32", False),
      (29, 41, 75, "float32", True),
      (29, 40, 80, "int8", False),
      (500, 100, 200, "float32", True),  # Threads share this one.
    ],
  )
  def test_a_product_that_is_never_stored(self, name, case):
    m, k, n, dtype, turned = case
    total = "int32" if dtype == "int8" else dtype
    x, w = _whole(*(m, k)[:: -1 if turned else 1]).astype(dtype), _whole(k, n, seed=1).astype(dtype)
    y, rows = _whole(m, n, seed=2).astype(total), lambda x: x.T if turned else x

    def function(x, w, y):
      return _EPILOGUES[name](jnp, jnp.dot(rows(x), w, preferred_element_type=total), y)

    with mock.patch.object(fuse_epilogues, "_fuse", wraps=fuse_epilogues._fuse) as fused:
      got = in_kernel(function)(x, w, y)
    assert_equal(got, _EPILOGUES[name](np, rows(x).astype(total) @ w.astype(total), y))
    fused.assert_called_once()


class AddendsTest(harness.TpuTestCase):
  @parameterized.parameters((8, 4096, 128), (64, 4096, 128), (2, 256, 1024), (64, 256, 64))
  def test_a_large_addend_keeps_a_product_of_small_terms(self, m, k, n):
    a, b = np.full((m, k), 1 / (32 * k), np.float32), np.ones((k, n), np.float32)
    c = np.full((m, n), 2.0**18, np.float32)  # Its last bit is the whole product.
    assert_equal(in_kernel(lambda a, b, c: c + a @ b)(a, b, c), c + np.float32(1 / 32))


class MaskedOperandsTest(harness.TpuTestCase):
  @parameterized.product(transposed=[False, True], dtype=["float32", "float64"])
  def test_zeros_at_either_end_of_a_row(self, transposed, dtype):
    def masked_dot(a, b, low, high):
      offsets = jnp.arange(a.shape[1]) - jnp.arange(a.shape[0])[:, None]
      a = jnp.where((low <= offsets) & (offsets <= high), a, -0.0)
      return (a.T if transposed else a) @ b

    self.enter_context(jax.enable_x64(dtype == "float64"))
    call, a = in_kernel(masked_dot), sample((168, 168), dtype)
    for band in (-200, 200), (-200, 0), (0, 200), (-40, 33), (1, 0):
      for special in 1, np.inf, np.nan:
        b = sample((168, 75), dtype, seed=1)
        b[3, 70] = b[155, 2] = special
        arguments = a, b, *np.int32(band)[:, None]
        with self.subTest(band=band, special=special):
          assert_equal(call(*arguments), masked_dot(*arguments))


if __name__ == "__main__":
  absltest.main()
