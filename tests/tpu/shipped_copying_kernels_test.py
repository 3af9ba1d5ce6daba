"""The kernels that JAX ships which manage their own copies, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental.pallas.ops.tpu import all_gather, paged_attention, ragged_paged_attention

from smalti.tests import harness

jax.config.update("jax_num_cpu_devices", 8)

DIM, PAGE = 128, 16


class ShippedKernelsTest(harness.TpuTestCase):
  chip = "tpu-v5p"

  @parameterized.parameters(None, "kv_head", "batch")
  def test_paged_attention(self, megacore_mode):
    rng, lengths = np.random.default_rng(0), np.int32([1, 128, 47, 80])
    table = np.int32(rng.permutation(32).reshape(4, 8))
    q = np.float32(rng.normal(size=(4, 2, 8, DIM)) / DIM**0.5)
    k, v = np.float32(rng.normal(size=(2, 2, 32, PAGE, DIM)))
    got = paged_attention.paged_attention(
      q.reshape(4, 16, DIM),
      k,
      v,
      lengths,
      table,
      pages_per_compute_block=2,
      megacore_mode=megacore_mode,
    )
    for i, length in enumerate(lengths):
      keys, values = (pages[:, table[i]].reshape(2, -1, DIM)[:, :length] for pages in (k, v))
      want = jax.nn.softmax(q[i] @ keys.swapaxes(1, 2)) @ values
      np.testing.assert_allclose(got[i], want.reshape(16, DIM), atol=2e-2)

  def test_ragged_paged_attention(self):
    rng, queries, lengths = np.random.default_rng(0), [1, 40, 23], np.int32([100, 40, 57])
    table = np.int32(rng.permutation(24).reshape(3, 8))
    q = jnp.bfloat16(rng.normal(size=(sum(queries), 8, DIM)) / DIM**0.5)
    kv = jnp.bfloat16(rng.normal(size=(24, PAGE, 4, DIM)))
    args = q, kv, lengths, table, np.int32(np.cumsum([0, *queries])), np.int32([3])
    got = ragged_paged_attention.ragged_paged_attention(
      *args, num_kv_pages_per_block=2, num_queries_per_block=32
    )
    want = ragged_paged_attention.ref_ragged_paged_attention(*args)
    np.testing.assert_allclose(np.float32(got), np.float32(want), atol=3e-2)

  @parameterized.parameters(4, 8)
  def test_ring_all_gather(self, devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("x",))
    x = np.arange(devices * 16 * 128, dtype=np.float32).reshape(-1, 128)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    gathered = all_gather.all_gather(sharded, mesh=mesh, axis_name="x")
    self.assertLen(gathered.addressable_shards, devices)
    for shard in gathered.addressable_shards:
      np.testing.assert_array_equal(shard.data, x)


if __name__ == "__main__":
  absltest.main()
