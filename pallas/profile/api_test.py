"""Profiles of single TPU kernels, against FLOPs, bytes and schedules worked out by hand."""

import dataclasses
import functools
import json
import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.pallas.profile import api, summary, tpu_model
from smalti.pallas.profile.profile_test_util import (
  HBM,
  SMEM,
  SQUARING,
  abstract,
  matmul,
  rowwise,
  square,
)

_V5E = api.model_of("tpu-v5e")
_BYTE, _LATENCY = _V5E.rates["hbm"].seconds, _V5E.hardware.copy_latency
_MIB = 1 << 20
_X = abstract(2048, 2048, dtype=jnp.bfloat16)
_TPUS = [f"tpu-{version.value}" for version in pltpu.ChipVersion]


def _kernel(*args, **kwargs):
  (kernel,) = smalti.profile(*args, **kwargs).kernels
  return kernel


def _stream(x, *, ahead, work=lambda x: x @ x):
  """Applies `work` to each matrix of `x`, which it copies in by hand."""

  def kernel(x_ref, o_ref, buffers, arrived):
    def copy(i):
      return pltpu.make_async_copy(x_ref.at[i], buffers.at[i % 2], arrived.at[i % 2])

    if ahead:
      copy(0).start()

    @pl.loop(0, x.shape[0])
    def _(i):
      pl.when(i + ahead < x.shape[0])(lambda: copy(i + ahead).start())
      copy(i).wait()
      o_ref[...] = work(buffers[i % 2])

  scratch = pltpu.VMEM((2, *x.shape[1:]), x.dtype), pltpu.SemaphoreType.DMA((2,))
  return pl.pallas_call(kernel, abstract(*x.shape[1:]), in_specs=[HBM], scratch_shapes=scratch)(x)


class CountsTest(parameterized.TestCase):
  @parameterized.parameters(
    # Each of x and y is read once for each block of the other, and the f32 result is written once.
    ((512, 512, 512), (4 + 4) * 8 + 16),
    ((1024, 256, 256), (8 + 2) * 8 + 16),
    # With all of the contraction in one block, x's block stays while j runs.
    ((512, 2048, 512), (1 + 4) * 8 + 16),
    ((512, 2048, 2048), (1 + 1) * 8 + 16),
  )
  def test_matmul(self, block, mebibytes):
    kernel = _kernel(matmul, _X, _X, block=block)
    self.assertEqual((kernel.name, kernel.calls), ("product", 1))
    self.assertEqual((kernel.flops, kernel.hbm_bytes), (2 * 2048**3, mebibytes * _MIB))

  def test_an_edge_block_copies_what_its_array_has(self):
    self.assertEqual(_kernel(rowwise, jnp.exp, abstract(1000, 256)).hbm_bytes, 2 * 1000 * 256 * 4)

  def test_a_narrow_block_is_copied_in_whole_tiles(self):
    kernel = _kernel(rowwise, jnp.exp, abstract(65536, 8))
    self.assertEqual(kernel.hbm_bytes, 2 * 65536 * 128 * 4)
    self.assertRegex(kernel.losses[0].message, r"\[512, 8\] of `._ref` fills 6% of the tiles")

  def test_skipped_steps_do_no_work(self):
    def causal(x_ref, o_ref):
      @pl.when(pl.program_id(1) <= pl.program_id(0))
      def _():
        o_ref[...] = x_ref[...] @ x_ref[...]

    x = abstract(128, 128)
    self.assertEqual(_kernel(pl.pallas_call(causal, x, grid=(9, 9)), x).flops, 45 * SQUARING)

  @parameterized.parameters(([0, 0, 0, 0], 1), ([0, 0, 1, 1], 2), ([0, 1, 0, 1], 4), (None, 4))
  def test_prefetched_indices_decide_what_is_fetched(self, pages, fetches):
    def gather(pages, x):
      spec = pltpu.PrefetchScalarGridSpec(
        1, (4, 3), [pl.BlockSpec((None, 256, 1024), lambda i, _, pages: (pages[i], 0, 0))]
      )
      body = lambda _, x_ref, o_ref: o_ref.set(x_ref[...])
      return pl.pallas_call(body, abstract(256, 1024), grid_spec=spec)(pages, x)

    pages = np.int32(pages) if pages else abstract(4, dtype=jnp.int32)
    profile = smalti.profile(gather, pages, abstract(2, 256, 1024))
    self.assertEqual(profile.kernels[0].hbm_bytes, (fetches + 1) * _MIB)
    self.assertLen(profile.assumptions, int(not isinstance(pages, np.ndarray)))

  def test_indices_that_the_kernel_copies_and_adds_up(self):
    def kernel(counts_hbm, x_ref, o_ref, counts, total, vector):
      pltpu.sync_copy(counts_hbm.at[1], counts)
      pltpu.sync_copy(counts_hbm.at[pl.ds(0, 1)], vector)
      total[0] = jnp.sum(vector[...] * 2)

      @pl.loop(0, 4)
      def _(i):
        total[0] += counts[i]

      o_ref[...] = lax.fori_loop(0, total[0], lambda _, x: x @ x, x_ref[...])

    x, counts = abstract(128, 128), np.arange(8, dtype=np.int32).reshape(2, 4)
    scratch = [
      pltpu.SMEM((4,), jnp.int32),
      pltpu.SMEM((1,), jnp.int32),
      pltpu.VMEM((1, 4), jnp.int32),
    ]
    call = pl.pallas_call(kernel, x, in_specs=[HBM, pl.BlockSpec()], scratch_shapes=scratch)
    profile = smalti.profile(call, counts, x)
    self.assertEqual((profile.kernels[0].flops, profile.assumptions), ((12 + 22) * SQUARING, []))

  def test_integer_arithmetic_is_that_of_lax(self):
    def count(a, b):
      small = (a * 77777).astype(jnp.int8).astype(jnp.int32)
      bits = lax.shift_right_logical(a, 27) + (a >> 3) + (b << 2) + (~a & 12) + (a ^ b)
      mixed = a // b + a % b + lax.rem(a, b) + jnp.sign(a) + jnp.where((a < b) | (b == 3), 5, 9)
      return abs(small + bits + mixed + (a.astype(jnp.uint32) > 5)) % 61

    def kernel(s_ref, x_ref, o_ref):
      o_ref[...] = lax.fori_loop(0, count(s_ref[0], s_ref[1]), lambda _, x: x @ x, x_ref[...])

    x = abstract(128, 128)
    call = pl.pallas_call(kernel, x, in_specs=[SMEM, pl.BlockSpec()])
    for pair in np.int32([[-70001, 3], [2**30, -7], [5, 11]]):
      self.assertEqual(_kernel(call, pair, x).flops, count(*jnp.asarray(pair)) * SQUARING)

  def test_an_unknown_bound_is_as_far_as_the_refs_reach(self):
    def kernel(length_ref, x_ref, o_ref):
      @pl.loop(0, pl.cdiv(length_ref[0], 128))
      def _(i):
        o_ref[...] = x_ref[pl.ds(i * 128, 128)] @ o_ref[...]

    call = pl.pallas_call(kernel, abstract(128, 128), in_specs=[SMEM, pl.BlockSpec()])
    profile = smalti.profile(call, abstract(1, dtype=jnp.int32), abstract(896, 128))
    self.assertEqual(profile.kernels[0].flops, 7 * SQUARING)
    (assumption,) = profile.assumptions
    self.assertRegex(assumption, r"api_test.py:\d+: .*7 times.*`length_ref`.*argument `args\[0\]`")

  def test_an_unknown_bound_ends_with_its_row_of_a_flat_table(self):
    def kernel(table_ref, x_ref, o_ref):
      row = pl.program_id(0) * 5

      @pl.loop(0, table_ref[0])
      def _(i):
        o_ref[...] = x_ref[table_ref[row + i]] @ o_ref[...]

    call = pl.pallas_call(kernel, abstract(128, 128), grid=(3,), in_specs=[SMEM, pl.BlockSpec()])
    kernel = _kernel(call, abstract(15, dtype=jnp.int32), abstract(99, 128, 128))
    self.assertEqual(kernel.flops, 15 * SQUARING)

  def test_a_branch_on_data_takes_its_longer_side(self):
    def kernel(x_ref, o_ref):
      x = x_ref[...]
      o_ref[...] = lax.cond(x.sum() > 0, lambda: x, lambda: x @ x)

    profile = smalti.profile(pl.pallas_call(kernel, abstract(128, 128)), np.ones((128, 128), "f"))
    self.assertEqual(profile.kernels[0].flops, SQUARING)
    self.assertIn("longer side", profile.assumptions[0])

  def test_memory_does_not_grow_with_the_arrays(self):
    def peak(size):
      x = abstract(size, size, dtype=jnp.bfloat16)
      tracemalloc.start()
      self.addCleanup(tracemalloc.stop)
      tracemalloc.reset_peak()
      kernel = _kernel(matmul, x, x, block=(1024, 1024, 1024))
      self.assertEqual(kernel.flops, 2 * size**3)
      return tracemalloc.get_traced_memory()[1]

    self.assertLess(peak(1 << 16), 16 * _MIB)


class ScheduleTest(parameterized.TestCase):
  def assertNear(self, actual, expected, tolerance=0.02):
    self.assertAlmostEqual(actual / expected, 1, delta=tolerance)

  def test_a_stream_goes_at_the_speed_of_hbm(self):
    kernel = _kernel(rowwise, jnp.negative, abstract(1 << 16, 1024))
    self.assertEqual(kernel.bound, "hbm")
    self.assertNear(kernel.seconds, 512 * _MIB * _BYTE)

  @parameterized.parameters(_TPUS)
  def test_a_large_matmul_comes_near_the_peak(self, chip):
    x, semantics = abstract(8192, 8192, dtype=jnp.bfloat16), ("parallel", "parallel", "arbitrary")
    profile = smalti.profile(matmul, x, x, block=(2048, 2048, 2048), semantics=semantics, chip=chip)
    self.assertEqual(profile.kernels[0].bound, "mxu")
    self.assertBetween(2 * 8192**3 / profile.seconds / profile.peaks.flops, 0.65, 1)

  def test_the_matmul_of_jaxs_tutorial(self):
    """It took 11.7 ms on a v5e in blocks of 128."""
    x = abstract(4096, 4096, dtype=jnp.bfloat16)
    small, large = (_kernel(matmul, x, x, block=(n, n, n)) for n in (128, 1024))
    self.assertNear(small.seconds, 11.7e-3, 0.25)
    self.assertGreater(small.seconds, 10 * large.seconds)
    self.assertIn("`x_ref` [512, 512]", small.losses[0].rewrite)

  def test_a_copy_that_is_waited_for_at_once_overlaps_nothing(self):
    x = abstract(100, 512, 512)
    serial, overlapped = (_kernel(_stream, x, ahead=ahead) for ahead in (0, 1))
    copy = _MIB * _BYTE
    product = sum(line.seconds for line in serial.lines if line.unit != "wait") / 100
    self.assertNear(serial.seconds, 100 * (_LATENCY + copy + product))
    # Each of the two buffers is filled and then used, in turn.
    period = max(copy, product, (_LATENCY + copy + product) / 2)
    self.assertNear(overlapped.seconds, 100 * period, 0.05)
    self.assertRegex(serial.losses[0].message, "fetch of `x_ref`: it is waited for as soon as")
    self.assertIn("copy(i).wait()", serial.losses[0].place.source)

  def test_one_buffer_overlaps_nothing(self):
    x, block = abstract(8192, 8192, dtype=jnp.bfloat16), (1024, 1024, 1024)
    one, two = (_kernel(matmul, x, x, block=block, mode=pl.Buffered(n)) for n in (1, 2))
    self.assertBetween(one.seconds - two.seconds, 500 * 2 * _MIB * _BYTE, 512 * 5 * _MIB * _BYTE)
    self.assertIn("pl.Buffered(1)", one.losses[0].rewrite)

  def test_emit_pipeline_is_as_fast_as_the_built_in_one(self):
    x, spec = abstract(1 << 15, 1024), pl.BlockSpec((512, 1024), lambda i: (i, 0))
    body = lambda x_ref, o_ref: o_ref.set(jnp.exp(x_ref[...]))
    outer = lambda *refs: pltpu.emit_pipeline(body, grid=(64,), in_specs=[spec], out_specs=[spec])(
      *refs
    )
    emitted = _kernel(pl.pallas_call(outer, x, in_specs=[HBM], out_specs=HBM), x)
    built_in = _kernel(rowwise, jnp.exp, x)
    self.assertEqual(emitted.hbm_bytes, built_in.hbm_bytes)
    self.assertNear(emitted.seconds, built_in.seconds)

  def test_two_cores_share_a_parallel_axis(self):
    run = functools.partial(_kernel, matmul, _X, _X, block=(1024, 1024, 1024), chip="tpu-v5p")
    one, two = run(), run(semantics=("parallel", "arbitrary", "arbitrary"))
    self.assertEqual((one.flops, one.hbm_bytes), (two.flops, two.hbm_bytes))
    self.assertNear(one.seconds, 2 * two.seconds, 0.15)
    self.assertEqual(one.losses[0].kind, "idle core")

  @parameterized.parameters(
    ("tpu-v5e", jnp.bfloat16, (512, 512, 512), None, 1),
    ("tpu-v5e", jnp.int8, (512, 512, 512), None, 1 / 2),
    ("tpu-v5e", jnp.float32, (512, 512, 512), None, 1),
    ("tpu-v5e", jnp.float32, (512, 512, 512), "highest", 6),
    ("tpu-v6e", jnp.bfloat16, (512, 128, 512), None, 2),
    ("tpu-v6e", jnp.bfloat16, (512, 128, 128), None, 4),
  )
  def test_passes_and_padding_of_the_mxu(self, chip, dtype, block, precision, factor):
    x, model = abstract(2048, 2048, dtype=dtype), api.model_of(chip)
    kernel = _kernel(matmul, x, x, block=block, precision=precision, chip=chip)
    at_peak = kernel.flops / model.peaks.flops / model.constants.mxu_efficiency
    self.assertNear(kernel.shares["mxu"] * kernel.seconds, factor * at_peak)

  def test_registers_of_a_softmax(self):
    def softmax(x):
      e = jnp.exp2(x - x.max(axis=1, keepdims=True))
      return e / e.sum(axis=1, keepdims=True)

    kernel = _kernel(rowwise, softmax, abstract(512, 1024))
    registers = {
      u: kernel.shares[u] * kernel.seconds / _V5E.rates[u].seconds for u in ("eup", "xlu")
    }
    # A power for each of 512 registers, and a reciprocal and two reductions for each of 64 rows.
    self.assertNear(registers["eup"], 512 + 64, 1e-6)
    self.assertNear(registers["xlu"], 2 * 64, 1e-6)

  def test_refetches_that_hbm_cannot_hide(self):
    kernel = _kernel(matmul, _X, _X, block=(128, 1024, 1024), chip="tpu-v6e")
    self.assertEqual([(t.name, t.times) for t in kernel.traffic][0], ("y_ref", 16))
    self.assertEqual(kernel.losses[0].kind, "refetch")
    self.assertIn("grid axis 0", kernel.losses[0].rewrite)

  def test_lines_share_out_the_time(self):
    kernel = _kernel(matmul, _X, _X, block=(1024, 1024, 1024))
    self.assertNear(sum(line.seconds for line in kernel.lines), kernel.seconds, 1e-9)
    self.assertIn("jnp.dot", kernel.lines[0].place.source)

  def test_the_timeline_overlaps_copies_with_compute(self):
    events = _kernel(matmul, _X, _X, block=(1024, 1024, 1024)).timeline
    products = [event for event in events if event.name == "matmul"]
    fetches = [event for event in events if event.name == "fetch of `x_ref` (2 MiB)"]
    self.assertEqual((len(products), len(fetches)), (8, 8))
    for fetch, product in zip(fetches, products):
      self.assertLessEqual(fetch.start + fetch.seconds, product.start + 1e-12)
    for fetch, product in zip(fetches[1:], products):
      self.assertLess(fetch.start, product.start + product.seconds)


@releases.needs("pl.kernel(out_type)")
class SparseCoreTest(parameterized.TestCase):
  def test_all_subcores_gather_at_once(self):
    def gather(table, indices):
      mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
      rows = indices.size // (mesh.num_cores * mesh.num_subcores)
      scratch = pltpu.VMEM((rows,), jnp.int32), pltpu.VMEM((rows, 128), jnp.float32)

      @pl.kernel(out_type=abstract(indices.size, 128), mesh=mesh, scratch_types=scratch)
      def lookup(table_ref, indices_ref, o_ref, own, found):
        first = (lax.axis_index("core") * mesh.num_subcores + lax.axis_index("subcore")) * rows
        pltpu.sync_copy(indices_ref.at[pl.ds(first, rows)], own)
        pltpu.sync_copy(table_ref.at[own], found)

        @pl.loop(0, rows)
        def _(i):
          found[i, :8] = found[i, :8] * 2

        pltpu.sync_copy(found, o_ref.at[pl.ds(first, rows)])

      return lookup(table, indices)

    indices, model = abstract(8192, dtype=jnp.int32), api.model_of("tpu-v6e")
    profile = smalti.profile(gather, abstract(1 << 20, 128), indices, chip="tpu-v6e")
    (kernel,) = profile.kernels
    self.assertEqual((kernel.hbm_bytes, kernel.bound), (8192 * (4 + 2 * 512), "hbm"))
    self.assertLess(kernel.seconds, 1.5 * kernel.hbm_bytes * model.rates["hbm"].seconds)
    cycles = kernel.shares["subcore"] * kernel.seconds * model.hardware.clock
    self.assertBetween(cycles / (8192 / 32), 3, 6)  # A load, a product and a store for each row.
    self.assertIn("SparseCore", kernel.caveat)


class InterfaceTest(parameterized.TestCase):
  def test_text_and_json_agree(self):
    profile = smalti.profile(lambda x: matmul(x, x) + 1, _X, chip="tpu-v6e")
    content = json.loads(profile.to_json())
    self.assertEqual(content["seconds"], profile.seconds)
    (kernel,), (outside,) = content["kernels"], content["outside"]
    self.assertEqual(kernel["flops"], 2 * 2048**3)
    self.assertAlmostEqual(kernel["seconds"] + outside["seconds"], profile.seconds)
    for part in "kernel `product`", f"bound by {kernel['bound']}", "17.2 GFLOP", "median error":
      self.assertIn(part, str(profile))

  def test_a_pickled_program_takes_the_same_time(self):
    """The benchmarks keep their programs on disk."""
    model, x = api.model_of("tpu-v6e"), abstract(1024, 1024, dtype=jnp.bfloat16)
    program = api.Bound(rowwise, (lambda x: (x * x + x) * x, x), {}).program(model.chip)
    own, restored = (summary.of(p, model) for p in (program, pickle.loads(pickle.dumps(program))))
    self.assertEqual(own.kernels[0].shares, restored.kernels[0].shares)

  def test_a_chip_without_timings_says_so(self):
    self.assertIn("No error was measured", str(smalti.profile(matmul, _X, _X, chip="tpu-v4")))

  def test_a_model_has_at_most_a_dozen_constants(self):
    self.assertLessEqual(len(dataclasses.fields(tpu_model.Model.Constants)), 12)

  @parameterized.parameters(("tpu-v9", "Unknown chip"), (None, "needs a chip"), ("host", "needs"))
  def test_chips_that_are_none(self, chip, message):
    with self.assertRaisesRegex(ValueError, message):
      smalti.profile(matmul, _X, _X, chip=chip)

  def test_a_wait_that_never_ends(self):
    def stuck(o_ref, semaphore):
      pl.semaphore_wait(semaphore)

    call = pl.pallas_call(stuck, abstract(8, 128), scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    with self.assertRaisesRegex(ValueError, r"never end: .*api_test.py:\d+ waits for `semaphore`"):
      smalti.profile(call)

  def test_too_many_steps(self):
    call = pl.pallas_call(lambda o_ref: None, abstract(8, 128), grid=(1 << 20, 1 << 20))
    with self.assertRaisesRegex(ValueError, "more than 67,108,864 steps"):
      smalti.profile(call)

  def test_no_trips(self):
    self.assertEqual(_kernel(square, np.int32(0), abstract(128, 128)).flops, 0)


if __name__ == "__main__":
  absltest.main()
