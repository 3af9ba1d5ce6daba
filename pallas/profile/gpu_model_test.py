"""Profiles of Mosaic GPU kernels, against FLOPs, bytes and schedules worked out by hand."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import smalti
from smalti.pallas import chips
from smalti.pallas.compat import releases_test_util as releases
from smalti.pallas.profile import api, gpu_chips, gpu_model
from smalti.pallas.profile.profile_test_util import abstract

jax.config.update("jax_num_cpu_devices", 2)

pltriton = releases.Module("pltriton")

_H100 = api.model_of("h100")
_SMS = 132
_TILED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
_HOG = plgpu.SMEM((30_000,), jnp.float32)  # With this, only one block fits on an SM.


def _half(*shape):
  return abstract(*shape, dtype=jnp.bfloat16)


def _tiled(*shape):
  return plgpu.SMEM(shape, jnp.bfloat16, transforms=_TILED)


def _profile(fn, *args, chip="h100", **kwargs):
  (kernel,) = smalti.profile(fn, *args, chip=chip, **kwargs).kernels
  return kernel


def _launch(body, out, blocks, *scratch, **options):
  return plgpu.kernel(
    body, out_type=out, scratch_types=scratch, grid=(blocks,), grid_names=("i",), **options
  )


def _products(x, *, blocks=_SMS, turns=64, columns=256, rows=64, hog=(_HOG,), **options):
  """Each warpgroup multiplies [rows, 64] by [64, columns] `turns` times, and touches no GMEM."""

  def body(x, out, a, b, *_):
    def multiply(acc):
      count = turns(x) if callable(turns) else turns
      pl.loop(0, count)(lambda _: plgpu.wgmma(acc, a, b.T) and None)
      plgpu.wgmma_wait(0)

    pl.run_scoped(multiply, plgpu.ACC((rows, columns)))

  return _launch(body, x, blocks, _tiled(rows, 64), _tiled(columns, 64), *hog, **options)(x)


def _matmul(a, b, *, tile=(128, 128), stages=4):
  (m, k), n, (tm, tn) = a.shape, b.shape[1], tile

  def body(a, b, out, staged):
    i, j = lax.axis_index("i"), lax.axis_index("j")

    def accumulate(acc):
      def step(_, a, b):
        plgpu.wgmma(acc, a, b)
        plgpu.wgmma_wait(int(stages > 1))

      spec = functools.partial(plgpu.BlockSpec, transforms=_TILED, delay_release=int(stages > 1))
      specs = spec((tm, 64), lambda k: (i, k)), spec((64, tn), lambda k: (k, j))
      plgpu.emit_pipeline(step, grid=(k // 64,), in_specs=specs, max_concurrent_steps=stages)(a, b)
      return acc[...]

    staged[...] = pl.run_scoped(accumulate, plgpu.ACC(tile)).astype(jnp.bfloat16)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, out.at[pl.ds(i * tm, tm), pl.ds(j * tn, tn)])
    plgpu.wait_smem_to_gmem(0)

  grid = {"grid": (m // tm, n // tn), "grid_names": ("i", "j")}
  return plgpu.kernel(body, out_type=_half(m, n), scratch_types=[_tiled(tm, tn)], **grid)(a, b)


def _fetches(x, row, *, blocks, turns, **options):
  """Each block fetches the 32 KiB row `row(block, turn)`, and waits for it."""
  axes = options.get("cluster_names")

  def body(x, out, smem, barrier):
    @pl.loop(0, turns)
    def _(turn):
      source = x.at[row(lax.axis_index("i"), turn)]
      plgpu.copy_gmem_to_smem(source, smem, barrier, collective_axes=axes)
      plgpu.barrier_wait(barrier)

  scratch = plgpu.SMEM(x.shape[1:], x.dtype), plgpu.Barrier()
  return _launch(body, abstract(128), blocks, *scratch, **options)(x)


def _rows(count):
  return abstract(count, 64, 128)


_ROW = 32 << 10
_X = abstract(128)
_PRODUCT = 2 * 64 * 64 * 256
_TURN = _PRODUCT * _SMS / 989.4e12 / _H100.constants.tensor_efficiency  # Its seconds on one SM.
_FIXED = _H100.launch_seconds + _H100.constants.block_seconds


class ScheduleTest(parameterized.TestCase):
  def assertClose(self, got, want, tolerance=0.03):
    self.assertAlmostEqual(got / want, 1, delta=tolerance)

  def test_products_run_at_the_tensor_cores_rate(self):
    kernel = _profile(_products, _X, turns=500)
    self.assertEqual((kernel.flops, kernel.hbm_bytes), (_SMS * 500 * _PRODUCT, 0))
    self.assertClose(kernel.seconds, _FIXED + 500 * _TURN, 0.01)
    self.assertEqual(kernel.bound, "tensor")

  @parameterized.parameters((1, 1), (_SMS, 1), (_SMS + 1, 2), (3 * _SMS, 3))
  def test_blocks_run_in_waves(self, blocks, waves):
    kernel = _profile(_products, _X, blocks=blocks, turns=500)
    self.assertClose(kernel.seconds, _FIXED + waves * 500 * _TURN)
    self.assertEqual("waves" in [loss.kind for loss in kernel.losses], blocks % _SMS > 0)

  def test_warpgroups_of_a_block_share_its_tensor_cores(self):
    kernel = _profile(_products, _X, turns=200, num_threads=2, thread_name="wg")
    self.assertClose(kernel.seconds, _FIXED + 400 * _TURN)

  def test_a_free_sm_takes_the_next_block(self):
    # The first block takes as long as four waves of the others, which leave its SM to it.
    turns = lambda _: jnp.where(lax.axis_index("i") == 0, 800, 200)
    kernel = _profile(_products, _X, blocks=1 + 4 * (_SMS - 1), turns=turns)
    self.assertClose(kernel.seconds, _FIXED + 800 * _TURN)

  def test_values_decide_the_work(self):
    counts = np.arange(_SMS, dtype=np.int32)
    turns = lambda x: x[lax.axis_index("i")]
    self.assertEqual(_profile(_products, counts, turns=turns).flops, counts.sum() * _PRODUCT)
    unknown = smalti.profile(_products, abstract(_SMS, dtype=np.int32), turns=turns, chip="h100")
    self.assertIn("abstract argument", unknown.assumptions[0])

  def test_smem_cannot_feed_a_narrow_product(self):
    kernel = _profile(_products, _X, turns=2000, rows=512, columns=16)
    # An instruction reads 2 KiB and 512 B in 20 cycles, and multiplies them in 8.
    self.assertClose(kernel.seconds, _FIXED + 2000 * _TURN / 2 * 20 / 8)
    self.assertEqual(kernel.losses[0].kind, "padding")

  def test_an_accumulator_that_outgrows_the_registers_spills(self):
    kinds = lambda rows: [loss.kind for loss in _profile(_products, _X, rows=rows).losses]
    self.assertNotIn("spills", kinds(64))
    self.assertIn("spills", kinds(192))

  @parameterized.parameters((0, 1), (256, 2))
  def test_registers_that_are_asked_for_keep_other_blocks_out(self, registers, waves):
    def body(x, out, smem, barrier):
      @pl.when(lax.axis_index("wg") == 0)
      def _():
        if registers:
          plgpu.set_max_registers(registers, action="increase")

        @pl.loop(0, 100)
        def _(_):
          plgpu.copy_gmem_to_smem(x, smem, barrier)
          plgpu.barrier_wait(barrier)

    scratch, threads = (plgpu.SMEM((128,), jnp.float32), plgpu.Barrier()), {"thread_name": "wg"}
    kernel = _profile(_launch(body, _X, 2 * _SMS, *scratch, num_threads=2, **threads), _X)
    self.assertClose(kernel.seconds, waves * 100 * _H100.constants.copy_seconds, 0.3)

  def test_a_warpgroup_waits_for_another(self):
    def body(x, out, a, b, barrier):
      def multiply(acc):
        pl.loop(0, 300)(lambda _: plgpu.wgmma(acc, a, b.T) and None)
        plgpu.wgmma_wait(0)

      @pl.when(lax.axis_index("wg") == 0)
      def _():
        pl.run_scoped(multiply, plgpu.ACC((64, 256)))
        plgpu.barrier_arrive(barrier)

      @pl.when(lax.axis_index("wg") == 1)
      def _():
        plgpu.barrier_wait(barrier)
        pl.run_scoped(multiply, plgpu.ACC((64, 256)))

    scratch = _tiled(64, 64), _tiled(256, 64), plgpu.Barrier()
    kernel = _profile(_launch(body, _X, 1, *scratch, num_threads=2, thread_name="wg"), _X)
    wait = max((e for e in kernel.timeline if "barrier" in e.name), key=lambda e: e.seconds)
    self.assertClose(wait.seconds, 300 * _TURN)
    self.assertIn("warpgroup 1", wait.track)

  def test_a_wait_that_nothing_ends_is_an_error(self):
    stuck = _launch(lambda x, out, barrier: plgpu.barrier_wait(barrier), _X, 2, plgpu.Barrier())
    with self.assertRaisesRegex(ValueError, "would never end.*gpu_model_test.py.*`barrier`"):
      _profile(stuck, _X)

  def test_special_functions_take_eight_cycles_a_warp(self):
    def body(x, out, smem):
      smem[...] = lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x), smem[...])

    def profile(approx_math):
      params = plgpu.CompilerParams(approx_math=approx_math)
      return _profile(
        _launch(body, _X, _SMS, plgpu.SMEM((64, 128), jnp.float32), compiler_params=params), _X
      )

    kernel = profile(True)
    self.assertClose(kernel.shares["sfu"] * kernel.seconds, 100 * 64 * 8 * _H100.cycle, 1e-6)
    self.assertEqual(kernel.bound, "sfu")
    self.assertGreater(profile(False).seconds, 2 * kernel.seconds)

  def test_cancelled_blocks_are_done_by_those_that_run(self):
    def body(x, out, a, b, hog):
      @plgpu.dynamic_scheduling_loop(("i",))
      def _(info):
        pl.run_scoped(lambda acc: plgpu.wgmma(acc, a, b.T) and None, plgpu.ACC((64, 256)))

    call = _launch(body, _X, 1000, _tiled(64, 64), _tiled(256, 64), _HOG)
    profile = smalti.profile(call, _X, chip="b200")
    self.assertEqual((profile.kernels[0].flops, profile.assumptions), (1000 * _PRODUCT, []))

  @parameterized.parameters(1, 2)
  def test_blackwell_multiplies_in_one_sm_or_a_pair(self, pair):
    axis = "c" if pair == 2 else None

    def body(x, out, a, b, acc, barrier):
      pl.loop(0, 500)(lambda _: plgpu.tcgen05_mma(acc, a, b, collective_axis=axis) and None)
      plgpu.tcgen05_commit_arrive(barrier, collective_axis=axis)
      plgpu.barrier_wait(barrier)

    acc = plgpu.TMEM((128, 256), jnp.float32, collective=pair == 2)
    scratch = _tiled(128, 64), _tiled(64, 256 // pair), acc, plgpu.Barrier(orders_tensor_core=True)
    call = _launch(body, _X, 148 // pair, *scratch, cluster=(pair,), cluster_names=("c",))
    kernel = _profile(call, _X, chip="b200")
    self.assertEqual(kernel.flops, 148 * 500 * 2 * _PRODUCT)
    rate = 2250e12 * _H100.constants.tensor_efficiency
    self.assertClose(kernel.seconds, _FIXED + kernel.flops / rate)


class MemoryTest(parameterized.TestCase):
  def test_what_is_read_once_comes_at_the_rate_of_hbm(self):
    blocks = 4 * _SMS
    kernel = _profile(
      _fetches, _rows(blocks * 16), lambda i, t: 16 * i + t, blocks=blocks, turns=16
    )
    self.assertEqual((kernel.hbm_bytes, kernel.bound), (blocks * 16 * _ROW, "hbm"))
    least = kernel.hbm_bytes / 3.35e12 / _H100.constants.hbm_efficiency
    self.assertBetween(kernel.seconds - _FIXED, least, 1.03 * least)

  def test_what_blocks_share_comes_from_hbm_once(self):
    kernel = _profile(_fetches, _rows(16), lambda _, turn: turn, blocks=4 * _SMS, turns=16)
    self.assertEqual((kernel.hbm_bytes, kernel.bound), (16 * _ROW, "l2"))

  @parameterized.parameters((256, 1), (4096, 2))
  def test_a_second_pass_hits_only_if_the_array_fits_in_l2(self, rows, times):
    def traffic():
      again = lambda _, turn: turn % rows
      return _profile(_fetches, _rows(rows), again, blocks=1, turns=2 * rows).hbm_bytes

    (found,) = {traffic() for _ in range(4)}  # What was compiled before makes no difference.
    self.assertBetween(found / (times * rows * _ROW), 1, 1.02)  # Two rows may share an entry.

  def test_a_lone_copy_takes_its_latency_and_its_time_in_the_port(self):
    kernel = _profile(_fetches, _rows(1), lambda *_: 0, blocks=1, turns=1000)
    each = (
      _H100.constants.copy_seconds + (_ROW / 64 + 2 * _H100.constants.sync_cycles) * _H100.cycle
    )
    self.assertBetween(kernel.seconds / 1000 / each, 0.95, 1.01)

  def test_a_multicast_reads_l2_once_for_its_cluster(self):
    def l2(**options):
      kernel = _profile(_fetches, _rows(8), lambda _, turn: turn, turns=8, **options)
      return kernel.shares["l2"] * kernel.seconds

    self.assertAlmostEqual(l2(blocks=64) / l2(blocks=32, cluster=(2,), cluster_names=("c",)), 2)

  def test_loads_and_stores_from_registers_are_traffic(self):
    def body(x, out):
      out[lax.axis_index("i")] = x[lax.axis_index("i")] + 1

    self.assertEqual(_profile(_launch(body, _rows(50), 50), _rows(50)).hbm_bytes, 100 * _ROW)

  def test_a_wait_for_a_store_blocks(self):
    def body(x, out, smem):
      @pl.loop(0, 100)
      def _(turn):
        plgpu.copy_smem_to_gmem(smem, out.at[turn])
        plgpu.wait_smem_to_gmem(0)

    kernel = _profile(_launch(body, _rows(100), 1, plgpu.SMEM((64, 128), jnp.float32)), _X)
    self.assertGreater(kernel.seconds, 100 * _ROW / 64 * _H100.cycle)

  def test_a_pallas_call_copies_its_blocks(self):
    def add(x_ref, o_ref):
      o_ref[...] = x_ref[...] + 1

    x, spec = _rows(2000), pl.BlockSpec((None, 64, 128), lambda i: (i, 0, 0))
    options = {"in_specs": [spec], "out_specs": spec, "compiler_params": plgpu.CompilerParams()}
    kernel = _profile(pl.pallas_call(add, x, grid=(2000,), **options), x)
    self.assertEqual((kernel.hbm_bytes, kernel.bound), (4000 * _ROW, "hbm"))

  def test_a_collective_gets_its_time_on_the_links(self):
    def body(x, out, smem, arrived):
      right = (lax.axis_index("d") + 1) % 2

      @pl.loop(0, 100)
      def _(turn):
        plgpu.copy_smem_to_gmem(smem, plgpu.remote_ref(out, right).at[lax.axis_index("i"), turn])

      plgpu.wait_smem_to_gmem(0)
      pl.semaphore_signal(arrived, device_id=right)
      pl.semaphore_wait(arrived)

    scratch = plgpu.SMEM((64, 128), jnp.float32), plgpu.SemaphoreType.REGULAR(())
    call = _launch(body, abstract(16, 100, 64, 128), 16, *scratch)
    mesh, whole = jax.sharding.Mesh(jax.devices()[:2], ("d",)), jax.sharding.PartitionSpec()
    kernel = _profile(
      jax.shard_map(call, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False), _X
    )
    self.assertBetween(kernel.seconds / (1600 * _ROW / 450e9), 1, 1.1)
    self.assertEqual(kernel.bound, "nvlink")
    self.assertIn("collective", kernel.caveat)


class MatmulTest(parameterized.TestCase):
  def test_flops_bytes_and_lines(self):
    x = _half(1024, 1024)
    kernel = _profile(_matmul, x, x)
    self.assertEqual((kernel.flops, kernel.hbm_bytes), (2 * 1024**3, 3 * 2 * 1024**2))
    self.assertAlmostEqual(sum(line.seconds for line in kernel.lines) / kernel.seconds, 1)

  def test_one_stage_hides_no_copy(self):
    x = _half(1024, 1024)
    one, four = (_profile(_matmul, x, x, stages=stages) for stages in (1, 4))
    self.assertGreater(one.seconds, 1.5 * four.seconds)
    self.assertIn("max_concurrent_steps", next(x for x in one.losses if x.kind == "wait").rewrite)

  def test_tune_prefers_large_tiles_and_drops_what_does_not_fit(self):
    x = _half(2048, 2048)
    small, large, too_large = {"tile": (64, 64)}, {"tile": (128, 128)}, {"stages": 16}
    ranking = smalti.tune(_matmul, [small, too_large, large], x, x, chip="h100")
    self.assertEqual([candidate for candidate, _ in ranking], [large, small])

  def test_a_sample_of_the_sms_agrees_with_all_of_them(self):
    x = _half(4096, 2048), _half(2048, 4096)
    whole = smalti.profile(_matmul, *x, chip="h100")
    with mock.patch.object(gpu_model, "PILOT_JUMPS", 100_000):
      sample = smalti.profile(_matmul, *x, chip="h100")
    self.assertEmpty(whole.assumptions)
    self.assertIn("8 of the SMs", sample.assumptions[0])
    self.assertEqual(sample.kernels[0].flops, 2 * 4096 * 2048 * 4096)
    self.assertAlmostEqual(sample.seconds / whole.seconds, 1, delta=0.08)


class ChipsTest(absltest.TestCase):
  def test_every_gpu_has_a_model_and_says_whether_it_was_measured(self):
    gpus = [name for name, chip in chips.CHIPS.items() if chip.platform == "gpu"]
    self.assertCountEqual(gpus, gpu_chips.HARDWARE)
    x = _rows(4096)
    fetch = functools.partial(_fetches, row=lambda i, _: i, blocks=4096, turns=1)
    h100, h200 = (smalti.profile(fetch, x, chip=chip) for chip in ("h100", "h200"))
    self.assertLess(h200.seconds, 0.8 * h100.seconds)
    self.assertIn("No error was measured for h200", str(h200))
    self.assertIn("timings from h100", str(h100))

  @releases.needs("pltriton")
  def test_a_triton_kernel_is_a_clear_error(self):
    def add(x_ref, o_ref):
      o_ref[...] = x_ref[...] + 1

    call = pl.pallas_call(add, _X, compiler_params=pltriton.CompilerParams())
    with self.assertRaisesRegex(NotImplementedError, "`add` at .*gpu_model_test.py.*Triton kernel"):
      smalti.profile(call, _X, chip="h100")


if __name__ == "__main__":
  absltest.main()
