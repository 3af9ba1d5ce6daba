"""Building sharded arrays, even and uneven, and the errors for buffers that do not fit."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

from smalti.jaxlib_ext.arrays import creation, uneven

if jax.config.jax_num_cpu_devices < 0:
  jax.config.update("jax_num_cpu_devices", 8)


def sharding(spec, shape=(3, 2)):
  chosen = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
  return jax.NamedSharding(jax.sharding.Mesh(chosen, ("x", "y")), spec)


def numbers(*shape):
  return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def buffers_of(x, spec):
  return [shard.data for shard in creation.device_put(x, sharding(spec)).addressable_shards]


def build(x, spec, buffers, **options):
  return creation.make_array_from_single_device_arrays(x.shape, sharding(spec), buffers, **options)


class ShardsTest(parameterized.TestCase):
  @parameterized.parameters(
    ((7,), P("x"), [3, 3, 3, 3, 1, 1]),
    ((7,), P(("x", "y")), [2, 2, 2, 1, 0, 0]),
    ((7,), P(("y", "x")), [2, 1, 2, 0, 2, 0]),
    ((1, 5), P("x", "y"), [3, 2, 0, 0, 0, 0]),
  )
  def test_shards_are_short_at_the_end(self, shape, spec, sizes):
    x = numbers(*shape)
    array = creation.device_put(x, sharding(spec))
    self.assertIsInstance(array, uneven.UnevenArray)
    self.assertEqual((array.shape, array.dtype, array.sharding), (shape, x.dtype, sharding(spec)))
    np.testing.assert_array_equal(array, x)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.device.id)
    self.assertEqual([shard.data.size for shard in shards], sizes)
    for shard in shards:
      self.assertEqual(shard.data.devices(), {shard.device})
      np.testing.assert_array_equal(shard.data, x[shard.index])

  @parameterized.product(size=(6, 7, 1), convert=(np.asarray, jnp.asarray))
  def test_callback_is_asked_once_for_each_distinct_shard(self, size, convert):
    x, asked = numbers(size, 2), []

    def callback(index):
      asked.append(index)
      return convert(x[index])

    array = creation.make_array_from_callback(x.shape, sharding(P("x")), callback)
    np.testing.assert_array_equal(array, x)
    self.assertEqual(isinstance(array, jax.Array), size == 6)
    self.assertEqual(sum(index[0].stop - index[0].start for index in asked), size)

  def test_a_callback_may_not_return_the_wrong_shape(self):
    with self.assertRaisesRegex(ValueError, r"cpu:4.*expected shape \(1,\), found \(3,\)"):
      creation.make_array_from_callback((7,), sharding(P("x")), lambda _: np.zeros(3))

  def test_a_spec_longer_than_the_shape(self):
    with self.assertRaisesRegex(ValueError, "2 entries, but the shape .* has rank 1"):
      creation.device_put(numbers(7), sharding(P("x", "y")))


class BuffersTest(parameterized.TestCase):
  @parameterized.product(size=(6, 7, 2), container=(list, tuple, collections.deque, iter))
  def test_any_sequence_in_any_order(self, size, container):
    x = numbers(size, 3)
    buffers = buffers_of(x, P("x", "y"))
    shuffled = container([buffers[n] for n in (4, 2, 5, 0, 3, 1)])
    np.testing.assert_array_equal(build(x, P("x", "y"), shuffled), x)

  def test_even_shards_are_not_copied(self):
    x = numbers(6, 4)
    buffers = buffers_of(x, P("x", "y"))
    array = build(x, P("x", "y"), buffers[::-1])
    self.assertCountEqual(
      [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards],
      [buffer.unsafe_buffer_pointer() for buffer in buffers],
    )

  def test_one_error_names_every_offending_device(self):
    x, devices = numbers(7), jax.devices()
    good = [jax.device_put(np.asarray(b), *b.devices()) for b in buffers_of(x, P("x"))]
    good[2].delete()
    buffers = [
      good[0][:2],
      good[1].astype(np.int32),
      good[2],
      good[3],
      good[3],
      good[5],
      jax.device_put(good[5], devices[7]),
      np.zeros(1),
    ]
    with self.assertRaises(ValueError) as caught:
      build(x, P("x"), buffers)
    for line in (
      r"expected 6 buffers, .* found 8",
      r"cpu:0.*expected shape \(3,\), found \(2,\)",
      r"cpu:1.*expected dtype float32, found int32",
      r"cpu:2.*found a deleted one",
      r"cpu:3.*repeated: expected one buffer, found 2",
      r"cpu:4.*missing: expected a buffer of shape \(1,\)",
      r"cpu:7.*not an addressable device of the sharding",
      r"arrays\[7\]: expected an array on one device, found a value of type ndarray",
    ):
      self.assertRegex(str(caught.exception), line)
    self.assertNotIn("cpu:5", str(caught.exception))

  def test_a_requested_dtype_is_checked(self):
    with self.assertRaisesRegex(ValueError, "expected dtype int32, found float32"):
      build(numbers(6), P("x"), buffers_of(numbers(6), P("x")), dtype=np.int32)

  def test_replicas_are_compared_bit_for_bit_on_request(self):
    x = np.full(7, np.nan, np.float32)
    buffers = buffers_of(x, P("x"))
    build(x, P("x"), buffers, check_replicas=True)
    buffers[3] = jnp.nan_to_num(buffers[3])
    build(x, P("x"), buffers)
    with self.assertRaisesRegex(ValueError, "cpu:3.*replica on cpu:2"):
      build(x, P("x"), buffers, check_replicas=True)


if __name__ == "__main__":
  absltest.main()
