"""Production SparseCore kernels of the tokamax package, unmodified, against plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from tokamax._src.ops.csa_gather import api as csa_gather
from tokamax._src.ops.lightning_indexer import api as lightning_indexer
from tokamax._src.ops.lightning_indexer import test_base as indexer_inputs
from tokamax._src.ops.masked_dense_mla import api as masked_dense_mla
from tokamax._src.ops.masked_dense_mla import test_base as masked_inputs
from tokamax._src.ops.ragged_gather import api as ragged_gather
from tokamax._src.ops.ragged_gather_reduce import api as ragged_gather_reduce
from tokamax._src.ops.sparse_mla import api as sparse_mla
from tokamax._src.ops.sparse_mla import test_base as sparse_inputs
from tokamax._src.ops.topk import api as topk

import smalti
from smalti.tests import harness


class SparseCoreOpsTest(harness.TpuTestCase):
  chip = "tpu-7x"

  def setUp(self):
    super().setUp()
    self.rng = np.random.default_rng(0)

  def run_kernels(self, op, *args, implementation="mosaic_tpu", **options):
    """The op's result, once `check` has taken its kernels and found one for a vector subcore."""
    function = jax.jit(functools.partial(op, implementation=implementation, **options))
    self.assertIn("VectorSubcoreMesh", str(function.trace(*args).jaxpr))
    report = smalti.check(function, *args, chip=self.chip)
    self.assertTrue(report.ok, report)
    return jax.tree.map(np.asarray, function(*args))

  def assert_close(self, got, want, tolerance):
    got, want = (np.asarray(x, np.float32) for x in (got, want))
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * abs(want).max(), equal_nan=False)

  # With few rows, the subcores of a core share each of them.
  @parameterized.parameters((32, 2048), (2, 16384))
  def test_top_k(self, rows, columns):
    scores = self.rng.standard_normal((rows, columns), np.float32)
    got = self.run_kernels(topk.top_k, scores, k=32)
    np.testing.assert_array_equal(np.sort(got), np.sort(jax.lax.top_k(scores, 32)[1]))

  def test_csa_gather(self):
    caches = [self.rng.integers(-(1 << 31), 1 << 31, (8, n, 128), np.int32) for n in (256, 64)]
    args = list(map(jnp.asarray, (*caches, self.rng.integers(0, 8 * 256, 4096, np.int32))))
    want = csa_gather.csa_gather(*args, top_k=512, implementation="xla")
    got = self.run_kernels(csa_gather.csa_gather, *args, top_k=512)
    jax.tree.map(np.testing.assert_array_equal, got, want)

  @parameterized.parameters(jnp.float32, jnp.bfloat16)
  def test_ragged_gather(self, dtype):
    x = self.rng.standard_normal((300, 256)).astype(dtype)
    indices, start, end = self.rng.integers(0, 300, 5000, np.int32), 2100, 4500
    args = x, indices, *np.int32([[start], [end]])
    got = self.run_kernels(ragged_gather.ragged_gather, *args, implementation="mosaic")
    np.testing.assert_array_equal(got[start:end], x[indices[start:end]])

  def test_ragged_gather_reduce(self):
    # The op leaves a smaller table to XLA.
    x = jnp.asarray(self.rng.standard_normal((5120, 2048), np.float32), jnp.bfloat16)
    indices, valid = self.rng.integers(0, 5120, 2048, np.int32), self.rng.random(2048) < 0.7
    weights = jnp.asarray(self.rng.random(2048), jnp.bfloat16)
    op = ragged_gather_reduce.ragged_gather_reduce
    got = self.run_kernels(op, x, indices, weights, valid, reduce_group_size=8)
    weighted = np.float32(x)[indices] * (np.float32(weights) * valid)[:, None]
    self.assert_close(got, weighted.reshape(-1, 8, 2048).sum(1), 1e-2)

  def test_sparse_mla(self):
    args, tokens = sparse_inputs.make_inputs(batch_size=4, topk=512)
    want = sparse_mla.sparse_mla(*args, sm_scale=0.05, implementation="xla")
    got = self.run_kernels(sparse_mla.sparse_mla, *args, sm_scale=0.05)
    self.assert_close(got[:tokens], want[:tokens], 2e-2)

  def test_masked_dense_mla(self):
    args, tokens = masked_inputs.make_inputs(batch_size=4, topk=64)
    op = functools.partial(
      masked_dense_mla.masked_dense_mla, sm_scale=1 / math.sqrt(masked_inputs.HEAD_DIM)
    )
    got = self.run_kernels(op, *args, implementation="mosaic")
    self.assert_close(got[:tokens], op(*args, implementation="xla")[:tokens], 2e-2)

  def test_lightning_indexer(self):
    inputs = indexer_inputs.make_test_inputs([1, 4], [256, 256])

    def op(inputs, implementation):
      return lightning_indexer.lightning_indexer(**inputs, k=16, implementation=implementation)

    got = self.run_kernels(op, inputs, implementation="mosaic")
    np.testing.assert_array_equal(np.sort(got), np.sort(op(inputs, "xla")))


if __name__ == "__main__":
  absltest.main()
