"""What surrounds kernels: loops, branches, gradients, devices, and XLA's own work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox

import smalti
from smalti.pallas.profile import api
from smalti.pallas.profile.profile_test_util import HBM, SQUARING, abstract, rowwise, square

jax.config.update("jax_num_cpu_devices", 4)

_X, _MIB = abstract(128, 128), 1 << 20


def _scanned(counts, x):
  return lax.scan(lambda x, n: (square(n, x), None), x, counts)[0]


def _nested(n, x):
  return lax.fori_loop(
    0, 3, lambda i, x: lax.fori_loop(0, 2, lambda j, x: square(n * i + j, x), x), x
  )


def _every_other(n, x):
  step = lambda i, x: lax.cond(i % 2 == 0, functools.partial(square, n + i), lambda x: x, x)
  return lax.fori_loop(0, 5, step, x)


def _halving(n, x):
  return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] // 2, square(*s)), (n, x))[1]


def _after_a_loop(n, x):
  return square(*lax.fori_loop(0, 3, lambda _, s: (s[0] * 2, square(1, s[1])), (n, x)))


def _through_a_ref(n, x):
  count = jax.new_ref(n)
  count[...] += 2
  return square(count[...], x)


def _dead(n, x):
  square(n, x)
  return square(1, x)


@jax.custom_vjp
def _with_gradient(x):
  return square(1, x)


_with_gradient.defvjp(lambda x: (square(2, x), None), lambda _, g: (square(5, g),))


class ControlTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("integers", lambda n, x: square(jnp.cumsum(jnp.sort(n))[1], x), [9, 2, 3], 1, 5),
    ("floats", lambda n, x: square(jnp.ceil(n / 4), x), 9, 1, 3),
    ("python loop", lambda n, x: square(n, square(n + 1, x)), 3, 2, 7),
    (
      "fixed loop",
      lambda n, x: lax.fori_loop(0, 1000, lambda _, x: square(n, x), x),
      2,
      1000,
      2000,
    ),
    ("dynamic loop", lambda n, x: lax.fori_loop(0, n, lambda _, x: square(2, x), x), 7, 7, 14),
    ("scan", _scanned, [1, 5, 1], 3, 7),
    ("nested", _nested, 10, 6, 63),
    ("branch in a loop", _every_other, 1, 3, 9),
    ("while", _halving, 9, 4, 16),
    ("after a loop", _after_a_loop, 1, 4, 11),
    ("switch", lambda n, x: lax.switch(n, [lambda i=i: square(i, x) for i in (3, 4, 5)]), 1, 1, 4),
    (
      "platform",
      lambda n, x: lax.platform_dependent(x, tpu=lambda x: square(n, x), default=abs),
      6,
      1,
      6,
    ),
    ("ref", _through_a_ref, 1, 1, 3),
    ("dead code", _dead, 9, 1, 1),
    ("vmap", lambda n, x: jax.vmap(square, (None, 0))(n, jnp.stack([x] * 3)), 2, 1, 6),
    ("gradient", lambda _, x: jax.grad(lambda x: jnp.sin(_with_gradient(x)).sum())(x), 0, 2, 7),
  )
  def test_known(self, function, n, calls, squarings):
    profile = smalti.profile(function, np.int32(n)[...], _X)
    self.assertEqual(sum(kernel.calls for kernel in profile.kernels), calls)
    self.assertEqual(sum(kernel.flops for kernel in profile.kernels), squarings * SQUARING)
    self.assertEmpty(profile.assumptions)

  @parameterized.parameters(
    (lambda n, x: lax.fori_loop(0, n, lambda _, x: square(2, x), x), "runs once.*`args\\[0\\]`"),
    (lambda n, x: lax.cond(n > 0, lambda: x, lambda: square(2, x)), "longest side.*`args\\[0\\]`"),
    (lambda n, x: square(square(1, x)[0, 0], x), "runs once.*what kernel `repeat` gives"),
  )
  def test_unknown(self, function, assumption):
    profile = smalti.profile(function, abstract(dtype=jnp.int32), _X)
    self.assertEqual(sum(kernel.flops for kernel in profile.kernels), 2 * SQUARING)
    self.assertRegex("\n".join(profile.assumptions), assumption)

  def test_a_long_loop_is_sampled(self):
    profile = smalti.profile(_scanned, np.arange(1000), _X)
    self.assertAlmostEqual(profile.kernels[0].flops / SQUARING / sum(range(1000)), 1, delta=0.01)
    self.assertIn("a sample of the 1,000 calls", profile.assumptions[0])

  def test_what_is_no_array_reaches_the_function(self):
    def function(batch, *, times, label):
      self.assertEqual((times, label, batch["rows"]), (3, "text", 128))
      return square(times, batch["x"])

    profile = smalti.profile(function, {"x": _X, "rows": 128}, times=3, label="text")
    self.assertEqual(profile.kernels[0].flops, 3 * SQUARING)


class OutsideTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("one fusion", lambda x: jnp.tanh(x * 2 + 1).astype(jnp.bfloat16), 4 + 2, 0),
    ("either side of a kernel", lambda x: rowwise(jnp.exp, x + 1) + x, 8 + 12, 0),
    ("views", lambda x: rowwise(jnp.exp, x.T.T[None][0]).reshape(4, 256, 1024), 0, 0),
    ("product", lambda x: x @ x.T, 8, 2 * 1024**3),
    ("loop", lambda x: lax.fori_loop(0, 10, lambda _, x: x * 2, x), 80, 0),
  )
  def test_bytes_and_flops(self, function, mebibytes, flops):
    outside = smalti.profile(function, abstract(1024, 1024)).outside
    self.assertAlmostEqual(sum(op.hbm_bytes for op in outside) / _MIB, mebibytes, places=2)
    self.assertEqual(sum(op.flops for op in outside), flops)


class DevicesTest(parameterized.TestCase):
  def sharded(self, function, *in_specs):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(
      function, mesh=mesh, in_specs=in_specs, out_specs=jax.P("x"), check_vma=False
    )

  def test_a_grouped_product_on_each_device(self):
    gmm = functools.partial(megablox.gmm, tiling=(128, 128, 128))
    function = self.sharded(gmm, jax.P("x"), jax.P(), jax.P())
    sizes = np.int32([100, 0, 284])  # The second group is empty, and the third starts in tile 0.
    profile = smalti.profile(function, abstract(4 * 512, 128), abstract(3, 128, 128), sizes)
    self.assertEqual((profile.kernels[0].flops, profile.assumptions), ((1 + 3) * SQUARING, []))

  def test_integers_that_differ_between_devices_are_the_first_ones(self):
    function = self.sharded(lambda n, x: square(n + lax.axis_index("x"), x), jax.P("x"), jax.P())
    profile = smalti.profile(function, np.int32([3, 4, 5, 6]), _X)
    self.assertEqual(profile.kernels[0].flops, 3 * SQUARING)
    self.assertIn("the integers of the first", profile.assumptions[0])

  def test_a_partitioned_function_is_timed_on_its_shards(self):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    function = smalti.partition(functools.partial(rowwise, jnp.exp), mesh=mesh, in_specs=jax.P("x"))
    for profiled in function, lambda x: function(x + 1):
      profile = smalti.profile(profiled, abstract(4096, 1024))
      self.assertEqual((profile.kernels[0].hbm_bytes, profile.assumptions), (2 * 4 * _MIB, []))

  def test_a_partitioned_function_reads_the_shardings_of_its_arguments(self):
    sharding = jax.NamedSharding(
      jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    )
    function = smalti.partition(lambda x, rows: rowwise(jnp.exp, x, rows), static_argnames="rows")
    x = jax.ShapeDtypeStruct((4096, 1024), jnp.float32, sharding=sharding)
    profile = smalti.profile(function, x, rows=256)
    self.assertEqual(profile.kernels[0].hbm_bytes, 2 * 4 * _MIB)
    self.assertEqual(smalti.tune(function, [{"rows": 256}], x), [({"rows": 256}, profile.seconds)])

  def test_a_ring_goes_at_the_speed_of_a_link(self):
    def gather(x_ref, o_ref, sent, arrived):
      me = lax.axis_index("x")
      pltpu.sync_copy(x_ref, o_ref.at[me])
      for step in range(3):
        slot = (me + 4 - step) % 4
        copy = lambda slot: pltpu.make_async_remote_copy(
          o_ref.at[slot], o_ref.at[slot], sent, arrived.at[slot], {"x": (me + 1) % 4}
        )
        copy(slot).start()
        copy(slot).wait_send()
        copy((slot + 3) % 4).wait_recv()

    semaphores = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.DMA((4,))
    call = pl.pallas_call(
      gather, abstract(4, 4096, 1024), in_specs=[HBM], out_specs=HBM, scratch_shapes=semaphores
    )
    profile = smalti.profile(self.sharded(call, jax.P("x")), abstract(4 * 4096, 1024))
    (kernel,), model = profile.kernels, api.model_of("tpu-v5e")
    by_hand = 16 * _MIB * (3 * model.rates["ici"].seconds + 2 * model.rates["hbm"].seconds)
    self.assertAlmostEqual(kernel.seconds / by_hand, 1, delta=0.02)
    self.assertEqual((kernel.bound, profile.assumptions), ("ici", []))
    self.assertIn("not validated", str(profile))

  def test_a_collective_outside_a_kernel(self):
    function = self.sharded(lambda x: lax.psum(x, "x"), jax.P("x"))
    profile, model = smalti.profile(function, abstract(4 * 4096, 1024)), api.model_of("tpu-v5e")
    by_hand = 2 * 16 * _MIB * 3 / 4 / (2 * model.hardware.link_bytes)
    self.assertAlmostEqual(profile.seconds / by_hand, 1, delta=0.02)


if __name__ == "__main__":
  absltest.main()
