"""What a chip leaves undefined is poison under a virtual chip, and zeros with no chip."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.gpu import kernels as gpu
from smalti.tests.kernels import assert_equal, assert_same, like, ramp

pltriton = releases.Module("pltriton")

jax.config.update("jax_num_cpu_devices", 2)

X = ramp(16, 128) + 1
ANY, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))
NAN = np.full((8, 128), np.nan, np.float32)
IN_PLACE = {"in_specs": [ROWS], "out_specs": ROWS, "input_output_aliases": {0: 0}}


def new_memory(dtype):
  """Scratch, a scope's memory, the padding of an input, and an output that nothing writes."""

  def kernel(x_ref, from_scratch, from_scope, padded, untouched, scratch):
    from_scratch[...], padded[...] = scratch[...], x_ref[...]
    from_scope[...] = pl.run_scoped(lambda ref: ref[...], pltpu.VMEM((8, 128), dtype))

  out, scratch = jax.ShapeDtypeStruct((8, 128), dtype), [pltpu.VMEM((8, 128), dtype)]
  options = {"grid": 1, "in_specs": [ROWS], "out_specs": [ROWS, ROWS, ROWS, ANY]}
  found = pl.pallas_call(kernel, [out] * 4, scratch_shapes=scratch, **options)(
    jnp.ones((1, 128), dtype)
  )
  return [np.asarray(x)[1:] for x in found]


class ValuesTest(parameterized.TestCase):
  @parameterized.parameters(
    ("float32", np.nan),
    ("bfloat16", np.nan),
    ("float8_e4m3fn", np.nan),
    ("float4_e2m1fn", 6),
    ("complex64", complex(np.nan, np.nan)),
    ("int32", 2**31 - 1),
    ("uint8", 255),
    ("int4", 7),
    ("bool", True),
  )
  def test_each_type(self, dtype, poison):
    with smalti.enabled("tpu-v5e"):
      assert_same(new_memory(dtype), [np.full((7, 128), poison, jnp.dtype(dtype))] * 4)

  def test_with_no_chip(self):
    with smalti.enabled("tpu-v5e"):
      new_memory("float32")  # It leaves poison in the memory that the next call gets.
    with smalti.enabled():
      assert_equal(new_memory("float32"), [0] * 4)

  @parameterized.parameters(("int32", -(2**31)), ("uint8", 128), ("float32", np.nan))
  def test_jaxs_own_option_gives_scratch_its_values(self, dtype, poison):
    if not hasattr(jax.config, "jax_pallas_poison_buffers"):
      self.skipTest("this release of JAX has no such option")
    self.addCleanup(jax.config.update, "jax_pallas_poison_buffers", False)
    jax.config.update("jax_pallas_poison_buffers", True)
    for chip in None, "tpu-v5e":
      with smalti.enabled(chip):
        assert_equal(new_memory(dtype)[:2], [poison] * 2)


class TpuTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled("tpu-v5e"))

  def test_an_aliased_output_block_is_not_fetched(self):
    def kernel(x_ref, o_ref):
      o_ref[:4] += 1
      o_ref[4:6] = x_ref[4:6]

    want = np.r_[NAN[:4], X[4:6], NAN[6:], X[8:]]
    assert_equal(pl.pallas_call(kernel, like(X), grid=1, **IN_PLACE)(X), want)

  def test_the_tpu_interpreter_keeps_the_last_block(self):
    def kernel(o_ref):
      o_ref[pl.program_id(0)] = jnp.full(128, pl.program_id(0), jnp.float32)

    def call():
      interpret = pltpu.InterpretParams()
      return pl.pallas_call(kernel, like(X), grid=2, out_specs=ROWS, interpret=interpret)()

    ours = call()
    smalti.disable()
    assert_same(ours, call())
    assert_equal(ours[8:11, 0], [0, 1, np.nan])

  @parameterized.parameters(
    (lambda k, i: (i, 0), (3, 2), True), (lambda i, k: (i, 0), (2, 3), False)
  )
  def test_a_block_that_comes_up_again_has_lost_its_sum(self, index_map, grid, is_lost):
    def kernel(o_ref):
      @pl.when(pl.program_id(grid.index(3)) == 0)
      def _():
        o_ref[...] = jnp.zeros_like(o_ref)

      o_ref[...] += 1

    spec = pl.BlockSpec((8, 128), index_map)
    got = pl.pallas_call(kernel, like(X), grid=grid, out_specs=spec)()
    assert_equal(got, np.nan if is_lost else 3)

  def test_blocks_that_no_step_visits(self):
    def kernel(order, o_ref):
      o_ref[...] = jnp.ones_like(o_ref)

    spec = pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))
    grid = pltpu.PrefetchScalarGridSpec(1, (2,), out_specs=spec)
    got = pl.pallas_call(kernel, like(X), grid_spec=grid)(np.int32([1, 1]))
    assert_equal(got, np.r_[NAN, np.ones((8, 128))])

  def test_a_grid_of_no_steps(self):
    def kernel(o_ref):
      o_ref[...] = jnp.ones_like(o_ref)

    assert_equal(pl.pallas_call(kernel, like(X), grid=(jnp.int32(0),))(), np.nan)

  def test_a_block_is_written_back_only_as_it_moves(self):
    def kernel(x_hbm, o_ref):
      i, k = pl.program_id(0), pl.program_id(1)
      pltpu.sync_copy(x_hbm.at[pl.ds(i * 8 + 7 - k, 1)], o_ref.at[pl.ds(k, 1)])

    options = IN_PLACE | {"in_specs": [ANY], "grid": (2, 7)}
    want = np.r_[X[7:0:-1], NAN[:1], X[15:8:-1], NAN[:1]]
    assert_equal(pl.pallas_call(kernel, like(X), **options)(X), want)

  def test_a_scope_is_new_at_each_entry(self):
    def kernel(o_ref):
      @pl.loop(0, 2)
      def _(i):
        def scoped(ref):
          o_ref[pl.ds(8 * i, 8)] = ref[...]
          ref[...] = jnp.ones_like(ref)

        pl.run_scoped(scoped, pltpu.VMEM((8, 128), X.dtype))

    assert_equal(pl.pallas_call(kernel, like(X))(), np.nan)

  @parameterized.named_parameters(
    ("window", lambda ref, i: ref[pl.ds(i, 8), pl.ds(i + 112, 8)], np.s_[:8, 112:120]),
    ("strided", lambda ref, i: ref[pl.ds(i, 4, 2), :], np.s_[:8:2, :128]),
    ("element", lambda ref, i: ref[i + 3, 5], np.s_[3, 5]),
    ("rows", lambda ref, i: ref[i + jnp.arange(8)], np.s_[:8, :128]),
    ("view", lambda ref, i: ref.at[:8].at[pl.ds(i, 8)][...], np.s_[:8, :128]),
  )
  def test_a_read_out_of_range(self, read, where):
    def kernel(at, x_ref, o_ref):
      o_ref[...] = read(x_ref, at[0])

    call = jax.jit(pl.pallas_call(kernel, like(X[where]), in_specs=[SMEM, pl.BlockSpec()]))
    grown = np.pad(X, 200, constant_values=np.nan)
    for i in -100, -4, 0, 5, 12, 13, 100:
      columns = i * (where == np.s_[:8, 112:120])
      assert_equal(call(np.int32([i]), X), grown[200 + i :, 200 + columns :][where])

  def test_a_read_beyond_a_reshaped_window(self):
    def kernel(at, x_ref, o_ref):
      o_ref[...] = x_ref.at[pl.ds(at[0], 8)].reshape(1024)[pl.ds(at[0], 1000)]

    got = pl.pallas_call(kernel, like(ramp(1000)), in_specs=[SMEM, ANY])(np.int32([12]), X)
    assert_equal(got, np.r_[X[12:], NAN[:4]].ravel()[12:1012])

  @parameterized.parameters("scratch", "output", "aliased")
  def test_what_a_peer_has_sent_is_not_filled_over(self, target):
    def kernel(x_ref, o_ref, inbox, sems):
      other, dst = {"x": 1 - jax.lax.axis_index("x")}, inbox if target == "scratch" else o_ref
      pltpu.async_remote_copy(x_ref.at[:4], dst.at[:4], sems.at[0], sems.at[1], other).wait()
      if target == "scratch":
        o_ref[...] = inbox[...]

    options = {"scratch_shapes": [pltpu.VMEM.like(NAN), pltpu.SemaphoreType.DMA((2,))]}
    options["input_output_aliases"] = {0: 0} if target == "aliased" else {}
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x"), "check_vma": False}
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    swap = jax.jit(jax.shard_map(pl.pallas_call(kernel, like(NAN), **options), mesh=mesh, **specs))
    assert_equal(swap(X), np.r_[X[8:12], NAN[:4], X[:4], NAN[:4]])


class GpuTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled("b200"))

  @parameterized.parameters(1, 2)
  def test_a_scope_is_new_at_each_entry(self, warpgroups):
    def body(x, out):
      @pl.loop(0, 2)
      def _(i):
        def scoped(smem):
          @pl.when(jax.lax.axis_index("wg") == warpgroups - 1)
          def _():
            out[pl.ds(8 * i, 8)] = smem[...]
            smem[...] = x[:8]

        pl.run_scoped(scoped, plgpu.SMEM.like(NAN), collective_axes="wg")

    assert_equal(gpu.kernel(body, X, num_threads=warpgroups, thread_name="wg")(X), np.nan)

  def test_a_reshape_of_a_scope_is_new_at_each_entry(self):
    def body(x, out):
      def write(smem):
        smem.reshape(256)[...] = x[...]

      def read(smem):
        out[...] = smem.reshape(256)[...]

      for scoped in write, read:
        pl.run_scoped(scoped, plgpu.SMEM((2, 128), X.dtype))

    x = ramp(256)
    assert_equal(gpu.kernel(body, x)(x), np.nan)

  def test_tmem(self):
    def body(x, out, tmem):
      out[...] = plgpu.async_load_tmem(tmem)

    x = ramp(128, 128)
    assert_equal(gpu.kernel(body, x, plgpu.TMEM(x.shape, x.dtype))(x), np.nan)

  @parameterized.parameters(16, 13)
  def test_under_triton_an_aliased_input_and_output_are_one_buffer(self, rows):
    def kernel(x_ref, o_ref):
      x_ref[...] += 8
      o_ref[...] *= 2
      o_ref[...] += x_ref[...]

    x = X[:rows]
    assert_equal(pl.pallas_call(kernel, like(x), grid=2, **IN_PLACE)(x), 4 * (x + 8))

  def test_under_triton_a_write_to_an_input_outlasts_its_block(self):
    def kernel(x_ref, o_ref):
      x_ref[...] += 1
      o_ref[...] = x_ref[...]

    x, spec = jnp.array(X), pl.BlockSpec((8, 128), lambda i: (i % 2, 0))
    call = pl.pallas_call(kernel, like(ramp(24, 128)), grid=3, in_specs=[spec], out_specs=ROWS)
    assert_equal(call(x), np.r_[X + 1, X[:8] + 2])
    assert_equal(x, X)

  def test_under_triton_padding_is_masked(self):
    def kernel(x_ref, o_ref, sums):
      everywhere = jnp.ones((8, 128), bool)
      o_ref[...] = jnp.ones_like(o_ref)
      sums[0] = pltriton.load(x_ref, mask=everywhere, other=0.0).sum()
      sums[1] = o_ref[...].sum()
      sums[2] = pltriton.load(x_ref.at[0], mask=jnp.arange(128) < 127).sum()

    outs = like([X[:13], ramp(2, 3)])
    specs = [ROWS, pl.BlockSpec((None, 3), lambda i: (i, 0))]
    _, sums = pl.pallas_call(kernel, outs, grid=2, in_specs=[ROWS], out_specs=specs)(X[:13])
    assert_equal(sums, np.array([[X[:8].sum(), 1024, np.nan], [X[8:13].sum(), np.nan, np.nan]]))

  def test_under_triton_an_index_may_leave_the_block_for_the_rest_of_the_array(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[pl.ds(jnp.int32(1) + 0 * pl.program_id(0), 8), :]

    got = pl.pallas_call(kernel, like(X), grid=2, in_specs=[ROWS], out_specs=ROWS)(X)
    assert_equal(got, np.r_[X[1:], NAN[:1]])


if __name__ == "__main__":
  absltest.main()
