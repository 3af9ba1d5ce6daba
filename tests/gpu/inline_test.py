"""What `inline_mgpu` may hold, and what it may not."""

import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, memref, nvvm

import smalti
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import (
  LANE,
  WARPGROUP,
  agrees,
  kernel,
  next_line,
  ramp,
  small,
)

inline_ptx = releases.function("jax.experimental.mosaic.gpu.utils:inline_ptx")
WGMMA, SPLAT = plgpu.Layout.WGMMA, plgpu.Layout.WG_SPLAT


def ptx(text, *args):
  @plgpu.inline_mgpu(arg_types=(SPLAT,) * len(args))
  def instruction(_, *args):
    inline_ptx(text, *(x.registers.item() for x in args))

  instruction(*args)


def ballot():
  everyone, true = (mgpu.c(-1, ir.IntegerType.get_signless(bits)) for bits in (32, 1))
  nvvm.vote_sync(everyone, true, nvvm.VoteSyncKind.ballot)


def on_registers(function, layout, want, x):
  def body(x, out):
    result = plgpu.ShapeDtypeStruct(want.shape, want.dtype, layout)
    inline = plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(function)
    any_gpu.store(out, inline(any_gpu.load(x, layout=layout, optimized=False)), optimized=False)

  return kernel(body, want)


class InlineTest(harness.GpuTestCase):
  def test_fences(self):
    @plgpu.inline_mgpu()
    def fences(_):
      mgpu.commit_shared()
      mgpu.warpgroup_barrier()
      nvvm.wgmma_fence_aligned()

    def body(x, out):
      fences()
      ptx("fence.acq_rel.gpu; nanosleep.u32 10;")
      out[...] = x[...]

    agrees(kernel(body, ramp(128)), ramp(128), ramp(128))

  @parameterized.parameters(LANE, WARPGROUP)
  def test_numbered_barriers_guard_a_buffer(self, semantics):
    x = ramp(6, 128)

    def body(x, out, smem):
      me = lax.axis_index("wg")

      @pl.loop(0, 6)
      def _(i):
        ptx("@$1 bar.sync $0, 256;", 8 + i % 2, me == 0)
        pl.when(me == 0)(lambda: any_gpu.store(out.at[i], smem[...]))
        pl.when(me == 1)(lambda: any_gpu.store(smem, x[i] + 1))
        ptx("@$1 bar.arrive $0, 256;", 8 + i % 2, me == 1)
        ptx("barrier.sync 10;")

    f = kernel(body, x, plgpu.SMEM.like(x[0]), threads={"wg": 3}, semantics=semantics)
    agrees(f, x + 1, x)

  @parameterized.parameters(
    WGMMA,
    plgpu.Layout.TCGEN05,
    plgpu.Layout.TCGEN05_TMEM_NATIVE,
    plgpu.Layout.WG_STRIDED((128, 16), vec_size=4),
  )
  def test_each_thread_holds_the_elements_that_its_layout_says(self, layout):
    x = small(0, 128, 16, dtype=np.int32)

    def add_place(_, xs):
      def one(value, index):
        row, column = (arith.index_cast(value.type, i) for i in index)
        return arith.addi(arith.muli(value, column), row)

      return xs.foreach(one, create_array=True, is_signed=True)

    want = (x * np.arange(16) + np.arange(128)[:, None]).astype(np.int32)
    agrees(on_registers(add_place, layout, want, x), want, x)

  def test_arithmetic(self):
    x = small(0, 64, 8, dtype=np.float32)
    f = on_registers(lambda _, xs: (xs < 1).select(xs * xs + 3.0, xs.max(2 * xs)), WGMMA, x, x)
    agrees(f, np.where(x < 1, x * x + 3, 2 * x), x)

  def test_functions_of_floats(self):
    x = abs(small(0, 64, 8, dtype=np.float32))

    def function(_, xs):
      waves = (xs.sin() + xs.cos(approx=True) + 1) * 1e9  # Beyond the signed integers.
      return waves.astype(ir.IntegerType.get_signless(32), is_signed=False)

    want = ((np.sin(x) + np.cos(x) + 1) * 1e9).astype(np.uint32)
    np.testing.assert_allclose(on_registers(function, WGMMA, want, x)(x), want, rtol=1e-4)

  def test_every_comparison_of_floats(self):
    x = np.resize(np.float32([-1, 0, 1, np.nan]), (64, 8))

    def compare(_, xs):
      def one(value, _):
        i32 = ir.IntegerType.get_signless(32)
        bits = mgpu.c(0, i32)
        for predicate in arith.CmpFPredicate:
          holds = arith.cmpf(predicate, value, mgpu.c(0, value.type))
          bits = arith.ori(bits, arith.select(holds, mgpu.c(1 << predicate, i32), mgpu.c(0, i32)))
        return bits

      return xs.foreach(one, create_array=True, is_signed=True)

    nan = np.isnan(x)
    ordered = {"EQ": x == 0, "GT": x > 0, "GE": x >= 0, "LT": x < 0, "LE": x <= 0, "NE": abs(x) > 0}
    meanings = {"AlwaysFalse": nan & ~nan, "ORD": ~nan, "UNO": nan, "AlwaysTrue": nan | ~nan}
    for name, holds in ordered.items():
      meanings |= {f"O{name}": holds, f"U{name}": holds | nan}
    want = sum(meanings[p.name].astype(np.int32) << int(p) for p in arith.CmpFPredicate)
    agrees(on_registers(compare, WGMMA, want, x), want, x)

  @parameterized.parameters(gpu.barrier, lambda: inline_ptx("bar.sync 0;"))
  def test_a_load_stays_before_the_barrier_after_it(self, meet):
    result = plgpu.ShapeDtypeStruct((), np.float32, SPLAT)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def read_and_meet(_, ref):
      value = memref.load(ref, [mgpu.c(5, ir.IndexType.get())])
      meet()
      meet()
      return mgpu.FragmentedArray.splat(value, ())

    def body(x, out, smem):
      everyone = plgpu.inline_mgpu()(lambda _: (meet(), None)[1])
      first = lax.axis_index("wg") == 0
      pl.when(first)(lambda: any_gpu.store(smem, x[...]))
      everyone()

      @pl.when(first)
      def _():
        out[...] = x[...] * 0 + read_and_meet(smem)

      @pl.when(~first)
      def _():
        everyone()
        smem[...] = -x[...]
        everyone()

    x = ramp(128)
    agrees(kernel(body, x, plgpu.SMEM.like(x), threads={"wg": 2}), np.full(128, x[5]), x)

  @parameterized.parameters(
    lambda: (nvvm.cp_async_bulk_commit_group(), nvvm.cp_async_bulk_wait_group(0)),
    lambda: inline_ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"),
  )
  @harness.virtual_only
  def test_the_sanitizer_sees_a_wait(self, wait):
    def body(x, out, smem):
      smem[...] = x[...]
      plgpu.copy_smem_to_gmem(smem, out, commit_group=False)
      plgpu.inline_mgpu()(lambda _: (wait(), None)[1])()
      smem[...] = -x[...]

    x = ramp(128)
    with smalti.enabled("h100", sanitize=True):
      agrees(kernel(body, x, plgpu.SMEM.like(x)), x, x, portable=False)

  def test_ptx_that_shuffles_bits(self):
    x = np.random.default_rng(0).integers(0, 1 << 32, (64, 8), np.uint32)
    text = """{ .reg .b32 t;
      shr.u32 t, $1, 4;
      prmt.b32 $0, $1, t, 0xB140;
      lop3.b32 $0, $0, 0x12345678, t, 0xCA; }"""

    def shuffle(_, xs):
      one = lambda value, _: inline_ptx(text, value, result_types=value.type)  # noqa: E731
      return xs.foreach(one, create_array=True, is_signed=False)

    t = x >> 4
    bytes_picked = x & 0xFF | (t & 0xFF) << 8 | (x >> 8 & 0xFF) << 16 | (x >> 31) * 0xFF << 24
    want = bytes_picked & 0x12345678 | ~bytes_picked & t
    agrees(on_registers(shuffle, WGMMA, x, x), want, x)

  @harness.virtual_only
  @releases.needs("jax.experimental.mosaic.gpu.utils:inline_ptx")
  def test_numbered_barrier_that_stays_shut(self):
    def body(out):
      pl.when(lax.axis_index("wg") == 1)(lambda: ptx("bar.sync 9, 256;"))

    with self.assertRaisesRegex(Exception, "(?s)deadlock.*warpgroup 1 waits on .* barrier 9"):
      np.asarray(kernel(body, ramp(128), threads={"wg": 2})())

  @parameterized.parameters(
    (lambda _, ref: inline_ptx("trap;"), "the instruction `trap`"),
    (lambda _, ref: ballot(), "a vote of the kind `ballot`"),
    (lambda launch, ref: launch.to_remote(ref, 0), "`to_remote` of the launch context"),
    (lambda _, ref: memref.alloca(ref.type, [], []), "the operation `memref.alloca`"),
  )
  @harness.virtual_only
  @releases.needs("jax.experimental.mosaic.gpu.utils:inline_ptx")
  def test_anything_else_is_unsupported(self, function, reason):
    lines = []

    def body(out):
      lines.append(next_line())
      plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))(function)(out)

    with self.assertRaisesRegex(smalti.UnsupportedError, reason) as raised:
      kernel(body, ramp(128))()
    self.assertIn(lines[0], str(raised.exception))


if __name__ == "__main__":
  absltest.main()
