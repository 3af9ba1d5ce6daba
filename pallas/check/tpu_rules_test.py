"""Each rule for TPUs, on either side of its edge. The verdicts expected are libtpu's."""

import itertools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas import chips
from smalti.pallas.check import check_test_util as util
from smalti.pallas.check import tiles
from smalti.pallas.check.check_test_util import ANY, MIB, S, blocked, check_indexed, f32
from smalti.pallas.compat import pipelines, probe


class BlockShapeTest(util.TestCase):
  @parameterized.parameters(
    ((64, 256), (8, 128), None),
    ((64, 100), (8, 100), None),
    ((12, 256), (12, 128), None),
    ((4, 3, 256), (None, 3, 128), None),
    ((4096,), (256,), None),
    ((64, 256), (8, 100), "(8, 128)"),
    ((64, 256), (12, 128), "(16, 128)"),
    ((6, 100), (3, 50), "(6, 100)"),
    ((64, 256), (None, 128), None if pipelines.takes_short_blocks() else "(64, 1, 256)"),
    ((4096,), (384,), "(1024,)"),
  )
  def test_rule(self, shape, block, rewrite):
    report = smalti.check(blocked(f32(*shape), block), f32(*shape))
    self.assertEqual([d.code for d in report.diagnostics], ["block-shape"] * (2 * bool(rewrite)))
    for diagnostic, name in zip(report.diagnostics, ("`x_ref`", "`o_ref`")):
      self.assertIn(name, diagnostic.message)
      self.assertIn(rewrite, diagnostic.hint)
      self.assertIn("pl.BlockSpec(block", diagnostic.place.source)


class MemoryTest(util.TestCase):
  @parameterized.parameters(
    (f32(1024, 128), (256, 128), None, 4 * 256 * 128 * 4),
    (f32(1024, 128), (256, 128), pl.Buffered(1), 2 * 256 * 128 * 4),
    (f32(256, 128), (256, 128), None, 2 * 256 * 128 * 4),  # One step has nothing to overlap.
    (f32(1024, 1), (256, 1), None, 4 * 256 * 128 * 4),
    (f32(4, 3, 130), (None, 3, 130), None, 4 * 4 * 256 * 4),
    (S((4, 1, 128), jnp.int8), (1, 1, 128), None, 4 * 4 * 128),
    (S((4, 20, 128), jnp.bfloat16), (1, 20, 128), None, 4 * 24 * 128 * 2),
    (S((64, 128), jnp.bool_), (8, 128), None, 4 * 8 * 128 * 4),
  )
  def test_counts_padding_and_buffers(self, x, block, mode, expected):
    (kernel,) = smalti.check(blocked(x, block, mode=mode), x).kernels
    self.assertEqual(kernel.memory_bytes, {"vmem": expected, "smem": 0})

  @parameterized.parameters(
    ("tpu-v5e", 1024, None, None),
    ("tpu-v5e", 1032, None, "vmem-limit"),
    ("tpu-v6e", 2048, None, None),
    ("tpu-v6e", 2056, None, "vmem-limit"),
    ("tpu-v5e", 4096, 64 * MIB, None),
    ("tpu-v5e", 512, 4 * MIB, "vmem-limit"),
    ("tpu-v4", 2048, 64 * MIB, "vmem-limit"),  # More than it has.
  )
  def test_limit_in_force(self, chip, rows, limit, code):
    x, params = f32(1 << 16, 1024), pltpu.CompilerParams(vmem_limit_bytes=limit)
    report = smalti.check(blocked(x, (rows, 1024), compiler_params=params), x, chip=chip)
    self.assertFinds(report, code)

  def test_limit_from_libtpu_flags(self):
    x = f32(1 << 16, 1024)
    with mock.patch.dict(os.environ, LIBTPU_INIT_ARGS="--xla_tpu_scoped_vmem_limit_kib=65536"):
      self.assertFinds(smalti.check(blocked(x, (4096, 1024)), x), None)

  def test_the_rewrites_that_it_offers_pass(self):
    x = f32(8192, 1024)
    found = self.assertFinds(smalti.check(blocked(x, (2048, 1024)), x), "vmem-limit")
    self.assertIn("32 MiB of VMEM", found.message)
    for advice, mended in {
      "(1024, 1024)": blocked(x, (1024, 1024)),
      "pl.Buffered(1)": blocked(x, (2048, 1024), mode=pl.Buffered(1)),
      "40 * 2**20": blocked(
        x, (2048, 1024), compiler_params=pltpu.CompilerParams(vmem_limit_bytes=40 * MIB)
      ),
    }.items():
      self.assertIn(advice, found.hint)
      self.assertFinds(smalti.check(mended, x), None)

  def test_operands_that_xla_may_keep_in_vmem_only_warn(self):
    x = f32(4096, 1024)
    call = blocked(x, (2048, 1024))
    self.assertFinds(smalti.check(jax.jit(lambda x: call(x)[None]), x), "vmem-limit")
    self.assertFinds(smalti.check(lambda x: call(x + 1) * 2, x), "vmem-limit", severity="warning")
    for both in lambda x: (call(x), call(x + 1) * 2), lambda x: (call(x + 1) * 2, call(x)):
      self.assertFinds(smalti.check(both, x), "vmem-limit")

  @parameterized.parameters((f32(1 << 17, 1), True), (S((1 << 15, 1, 128), jnp.int8), False))
  def test_advises_a_wider_block_only_if_it_is_narrow(self, x, is_narrow):
    (found,) = smalti.check(blocked(x, x.shape), x).diagnostics
    self.assertEqual("last dimension of 128" in found.hint, is_narrow)

  @parameterized.parameters((True, "error"), (False, "warning"))
  def test_scratch_that_may_be_optimised_away_only_warns(self, accumulates, severity):
    def kernel(i_ref, x_ref, o_ref, s_ref):
      s_ref[:8, :128] = x_ref[...] + (s_ref[:8, :128] if accumulates else 0)
      o_ref[...] = s_ref[:8, :128]

    scratch = [pltpu.VMEM((8192, 1024), jnp.float32)]
    report = check_indexed(kernel, f32(8, 128), f32(8, 128), scratch_shapes=scratch)
    self.assertFinds(report, "vmem-limit", severity=severity)

  def test_scopes_add_up_only_where_they_nest(self):
    def kernel(i_ref, x_ref, o_ref):
      def scoped(rows, inside=lambda: None):
        def body(ref):
          o_ref[...] += ref[:8]
          inside()

        pl.run_scoped(body, pltpu.VMEM((rows, 128), jnp.float32))

      scoped(40)
      scoped(32, lambda: scoped(16))
      o_ref[...] += x_ref[...]

    (found,) = check_indexed(kernel, f32(8, 128), f32(8, 128)).kernels
    self.assertEqual(found.memory_bytes["vmem"], (8 + 8 + 32 + 16) * 512)

  def test_counts_the_buffers_of_an_inner_pipeline(self):
    deep, plain = (
      pl.BlockSpec((1024, 1024), lambda i: (i, 0), pipeline_mode=mode)
      for mode in (pl.Buffered(3), None)
    )

    def kernel(x_hbm, o_hbm):
      pltpu.emit_pipeline(util.copy_kernel, grid=(8,), in_specs=[deep], out_specs=[plain])(
        x_hbm, o_hbm
      )

    x = f32(8192, 1024)
    report = smalti.check(pl.pallas_call(kernel, x, in_specs=[ANY], out_specs=ANY), x)
    self.assertIn("12 MiB", self.assertFinds(report, "vmem-limit", at="emit_pipeline").message)
    self.assertEqual(report.kernels[0].memory_bytes["vmem"], 20 * MIB)

  @parameterized.parameters(((200_000,), None), ((300_000,), "HBM"), ((4096, 2), "(8192,)"))
  def test_smem(self, shape, advice):
    def kernel(table_ref, o_ref):
      o_ref[...] = jnp.full((8, 128), table_ref[(0,) * len(shape)])

    spec = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(1,))
    report = smalti.check(pl.pallas_call(kernel, f32(8, 128), grid_spec=spec), f32(*shape))
    if found := self.assertFinds(report, advice and "smem-limit"):
      self.assertIn(advice, found.hint)

  def test_warns_of_a_product_that_has_no_room_to_spill(self):
    def kernel(i_ref, x_ref, o_ref):
      logits = x_ref[...] @ x_ref[...].T
      o_ref[...] = jax.nn.softmax(logits) @ x_ref[...]

    report = check_indexed(kernel, f32(4096, 128), f32(4096, 128))
    self.assertFinds(report, "spills", at="logits =", severity="warning")


class AlignmentTest(util.TestCase):
  @parameterized.named_parameters(
    ("product", lambda i: i * 128 + 256, True),
    ("claim", lambda i: pl.multiple_of(i, 64) * 2, True),
    ("minimum", lambda i: jnp.minimum(i * 128, 256), True),
    ("selection", lambda i: jnp.where(i > 0, i * 128, 256), True),
    ("remainder", lambda i: i * 128 % 512, True),
    ("mask", lambda i: i & -128, True),
    ("static", lambda i: 5, True),
    ("plain", lambda i: i, False),
    ("too_small", lambda i: i * 64, False),
    ("offset", lambda i: i * 128 + 64, False),
    ("shift", lambda i: i << 7, False),
    ("carried", lambda i: lax.fori_loop(0, i, lambda _, n: n + 128, 0), False),
  )
  def test_what_the_compiler_proves(self, start, proven):
    def kernel(i_ref, x_ref, o_ref):
      o_ref[...] = x_ref[:, pl.ds(start(i_ref[0]), 128)]

    report = check_indexed(kernel, f32(8, 1024), f32(8, 128))
    if found := self.assertFinds(report, None if proven else "slice-alignment", at="pl.ds("):
      self.assertIn("pl.multiple_of(start, 128)", found.hint)

  @parameterized.parameters(
    (np.s_[-1], "Write 3."),
    (np.s_[3, pl.ds(-8, 8)], "Write 0."),
    (np.s_[-5], "in range"),
    (np.s_[3, -8:], None),
  )
  def test_negative_index(self, index, hint):
    def kernel(i_ref, x_ref, o_ref):
      o_ref[...] = x_ref[index]

    report = check_indexed(kernel, f32(4, 8, 128), f32(8, 128))
    if found := self.assertFinds(report, hint and "negative-index", at="x_ref[index]"):
      self.assertIn(hint, found.hint)

  @parameterized.parameters(
    (jnp.float32, 128, 8, 1, True),
    (jnp.float32, 256, 1, 1, True),
    (jnp.float32, 256, 8, 4, False),
    (jnp.float32, 256, 8, 8, True),
    (jnp.bfloat16, 128, 1, 1, False),
    (jnp.bfloat16, 128, 8, 8, True),
    (jnp.int8, 128, 8, 16, False),
    (jnp.int8, 128, 8, 32, True),
  )
  def test_dynamic_rows(self, dtype, width, rows, factor, compiles):
    def kernel(i_ref, x_ref, o_ref):
      o_ref[pl.ds(i_ref[0] * factor, rows)] = x_ref[...]

    report = check_indexed(kernel, S((rows, width), dtype), S((128, width), dtype))
    self.assertFinds(report, None if compiles else "slice-alignment")

  @parameterized.parameters((True, None), (False, "slice-alignment"))
  def test_an_unrolled_index_is_static(self, unroll, code):
    def kernel(i_ref, x_ref, o_ref):
      @pl.loop(0, 3, unroll=unroll)
      def _(i):
        o_ref[...] += x_ref[:, pl.ds(i * 3, 128)]

    self.assertFinds(check_indexed(kernel, f32(8, 512), f32(8, 128)), code)

  @parameterized.parameters((128, None), (256, "slice-alignment"))
  def test_window_of_rows_is_aligned_as_a_copy_is(self, width, code):
    def kernel(i_ref, x_ref, o_ref):
      o_ref[...] = x_ref.at[pl.ds(i_ref[0] * 2, 8)][:, :128]

    x, out = S((64, width), jnp.bfloat16), S((8, 128), jnp.bfloat16)
    self.assertFinds(check_indexed(kernel, x, out), code)

  def test_dead_code_is_no_fault(self):
    def kernel(i_ref, x_ref, o_ref):
      _ = x_ref[:, pl.ds(i_ref[0], 128)] + 1
      o_ref[...] = x_ref[:, :128]

    self.assertFinds(check_indexed(kernel, f32(8, 512), f32(8, 128)), None)

  @parameterized.parameters((128, None), (256, "strided-access"))
  def test_strides(self, width, code):
    def kernel(i_ref, x_ref, o_ref):
      o_ref[...] = x_ref[pl.ds(0, 8, 2)]

    self.assertFinds(check_indexed(kernel, f32(64, width), f32(8, width)), code)

  @parameterized.parameters(
    (f32(128, 128), lambda i: pl.ds(i, 12), (12, 128), "tpu-v5e", True),
    (f32(128, 256), lambda i: pl.ds(i * 8, 8), (8, 256), "tpu-v5e", True),
    (f32(128, 256), lambda i: pl.ds(i * 2, 2), (2, 256), "tpu-v5e", True),
    (f32(128, 256), lambda i: pl.ds(i, 8), (8, 256), "tpu-v5e", False),
    (f32(128, 256), lambda i: pl.ds(4, 8), (8, 256), "tpu-v5e", False),
    (f32(128, 256), lambda i: pl.ds(0, 12), (12, 256), "tpu-v5e", False),
    (f32(20, 256), lambda i: pl.ds(8, 12), (12, 256), "tpu-v5e", True),
    (S((128, 128), jnp.bfloat16), lambda i: pl.ds(1, 8), (8, 128), "tpu-v5e", False),
    (f32(8, 512), lambda i: (..., pl.ds(0, 64)), (8, 64), "tpu-v5e", False),
    (f32(8, 512), lambda i: (..., pl.ds(0, 64)), (8, 64), "tpu-v6e", True),
    (f32(16, 512), lambda i: (..., pl.ds(0, 64)), (16, 64), "tpu-v6e", False),
  )
  def test_copies(self, x, window, shape, chip, compiles):
    def kernel(i_ref, x_ref, o_ref):
      pltpu.sync_copy(x_ref.at[window(i_ref[0])], o_ref)

    report = check_indexed(kernel, x, S(shape, x.dtype), space=ANY, chip=chip)
    self.assertFinds(report, None if compiles else "copy-alignment", at="sync_copy")


def _dot(accumulator):
  return lambda x: jnp.dot(x, x, preferred_element_type=accumulator)


class ValuesTest(util.TestCase):
  def check(self, function, x, chip="tpu-v5e"):
    def kernel(i_ref, x_ref, o_ref):
      o_ref[...] = function(x_ref[...])

    return check_indexed(kernel, x, jax.eval_shape(function, x), chip=chip)

  @parameterized.parameters(
    (jnp.float16, lambda x: x, "tpu-v5e", False),
    (jnp.int8, lambda x: x + 1, "tpu-v6e", False),
    (jnp.int8, lambda x: x + 0, "tpu-v6e", True),
    (jnp.int16, lambda x: x + 1, "tpu-v5e", True),
    (jnp.int16, lambda x: jnp.maximum(x, 3), "tpu-v5e", False),
    (jnp.uint8, lambda x: lax.div(x, x), "tpu-v5e", False),
    (jnp.uint8, lambda x: lax.div(x, x), "tpu-v6e", True),
    (jnp.float8_e4m3fn, lambda x: x * x, "tpu-7x", False),
    (jnp.float8_e4m3fn, lambda x: x.astype(jnp.float32), "tpu-v4", True),
    (jnp.int8, _dot(jnp.int32), "tpu-v4", False),
    (jnp.int8, _dot(jnp.int32), "tpu-v5e", True),
    (jnp.int32, _dot(jnp.int32), "tpu-v5e", False),
    (jnp.bfloat16, _dot(jnp.bfloat16), "tpu-v5e", False),
    (jnp.bfloat16, _dot(jnp.float32), "tpu-v4", True),
  )
  def test_dtypes(self, dtype, function, chip, compiles):
    report = self.check(function, S((128, 128), dtype), chip)
    self.assertFinds(report, None if compiles else "dtype")

  @parameterized.parameters(((6, 100), (100, 6), "reshape"), ((8, 128), (16, 64), None))
  def test_reshape(self, old, new, code):
    self.assertFinds(self.check(lambda x: x.reshape(new), f32(*old)), code, severity="warning")


class GenerationsTest(util.TestCase):
  @parameterized.parameters(*((f"tpu-{version}",) for version in pltpu.ChipVersion))
  def test_tiles_are_those_of_jax(self, name):
    infer_tiling = probe.require(
      "jax._src.tpu_info:infer_tiling", "jax._src.pallas.mosaic.tpu_info:infer_tiling"
    )
    with smalti.enabled(name):
      for shape, dtype in itertools.product([(9,), (1, 5), (3, 5), (24, 200)], ["f4", "i2", "i1"]):
        want = infer_tiling(jax.core.ShapedArray(shape, jnp.dtype(dtype)))
        self.assertEqual(tiles.tile(shape, jnp.dtype(dtype), chips.CHIPS[name]), want)
    self.assertFinds(smalti.check(blocked(f32(64, 128), (16, 128)), f32(64, 128), chip=name), None)

  def test_sixteen_sublanes(self):
    if not hasattr(pltpu.ChipVersion, "TPU_8T"):
      self.skipTest("this release of JAX does not know the chip")

    def kernel(i_ref, x_ref, o_ref):
      o_ref[...] = x_ref[pl.ds(i_ref[0] * 8, 32), :]

    for chip, code, rows, registers in ("8i", None, 40, 8), ("8t", "slice-alignment", 48, 4):
      report = util.check_indexed(kernel, f32(40, 256), f32(32, 256), chip=chip)
      self.assertFinds(report, code)
      (found,) = report.kernels
      self.assertEqual(found.memory_bytes["vmem"], (rows + 32) * 256 * 4)
      self.assertEqual(found.explain().lines[0].values[0].registers, registers)


class WideAndGatheredTest(util.TestCase):
  @parameterized.parameters(
    ("v5e", (8, 128), 1, None),
    ("v5e", (8, 256), 1, "gather"),
    ("v5e", (8, 256), 0, None),
    ("v5e", (16, 128), 0, "gather"),
    ("v4", (8, 128), 0, "gather"),
  )
  def test_gather(self, chip, shape, axis, code):
    def kernel(x_ref, i_ref, o_ref):
      o_ref[...] = jnp.take_along_axis(x_ref[...], i_ref[...], axis=axis)

    call = pl.pallas_call(kernel, f32(*shape))
    report = smalti.check(call, f32(*shape), S(shape, jnp.int32), chip=chip)
    self.assertFinds(report, code, at="take_along_axis", severity="warning")

  @parameterized.parameters("float64", "int64")
  def test_operand_of_64_bits(self, dtype):
    def by_copy(x_ref, o_ref):
      pltpu.sync_copy(x_ref, o_ref)

    with jax.enable_x64():
      x = S((8, 128), dtype)
      self.assertFinds(smalti.check(pl.pallas_call(util.copy_kernel, x), x), "dtype", at="x_ref[")
      report = smalti.check(pl.pallas_call(by_copy, x), x)
    self.assertEqual([d.code for d in report.diagnostics], ["dtype"] * 2)

  @parameterized.parameters(("int64", "dtype"), ("int32", None))
  def test_value_of_64_bits(self, dtype, code):
    def kernel(x_ref, o_ref):
      rows = jax.lax.broadcasted_iota(dtype, x_ref.shape, 0)
      o_ref[...] = jnp.where(rows + 1 < 4, x_ref[...] * 2, 0)

    with jax.enable_x64():
      report = smalti.check(pl.pallas_call(kernel, f32(8, 128)), f32(8, 128))
    self.assertEqual(
      [d.place.source.split()[0] for d in report.diagnostics if d.code == "dtype"],
      ["rows"] * bool(code),
    )
    self.assertEqual(report.ok, code is None, report)


class ParallelAxisTest(util.TestCase):
  def check(self, kernel, index_map, claims, *, grid=(4, 4), vmap=False):
    spec = pltpu.PrefetchScalarGridSpec(
      1,
      grid=grid,
      in_specs=[pl.BlockSpec((8, 128), lambda i, j, table: (i, j))],
      out_specs=pl.BlockSpec((8, 128), index_map),
      scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)],
    )
    claims = [{"p": "parallel", "a": pltpu.ARBITRARY}[letter] for letter in claims]
    params = pltpu.CompilerParams(dimension_semantics=claims)
    call = pl.pallas_call(kernel, f32(32, 512), grid_spec=spec, compiler_params=params)
    call, x = (jax.vmap(call, (None, 0)), f32(2, 32, 512)) if vmap else (call, f32(32, 512))
    report = smalti.check(call, S((4,), jnp.int32), x)
    self.assertTrue(report.ok, report)
    return [d.message[:11] for d in report.diagnostics if d.code == "parallel-axis"]

  @parameterized.parameters(
    (lambda i, j, table: (i, j), "pp", []),
    (lambda i, j, table: (i, 0), "pa", []),
    (lambda i, j, table: (i, 0), "pp", [1]),
    (lambda i, j, table: (i // 2, j), "pp", [0]),
    (lambda i, j, table: (i % 3, 3 - j), "pp", [0]),
    (lambda i, j, table: (table[i], j), "pp", []),
    (lambda i, j, table: (table[i // 2], table[j] + 1), "pp", [0]),
  )
  def test_steps_that_share_an_output_block(self, index_map, claims, axes):
    def kernel(table, x_ref, o_ref, spare):
      o_ref[...] = x_ref[...]

    for vmap in False, True:
      found = self.check(kernel, index_map, claims, vmap=vmap)
      self.assertEqual(found, [f"Grid axis {axis}" for axis in axes])

  @parameterized.parameters(False, True)
  def test_named_axes(self, vmap):
    def kernel(table, x_ref, o_ref, first):
      @pl.when(jax.lax.axis_index("j") == 0)
      def _():
        first[...] = x_ref[...]

      o_ref[...] = first[...]

    options = {"grid": (("i", 4), ("j", 4)), "vmap": vmap}
    found = self.check(kernel, lambda i, j, table: (i, j), "pp", **options)
    self.assertEqual(found, ["Grid axis 1"])

  def test_axis_of_one_step(self):
    def kernel(table, x_ref, o_ref, spare):
      o_ref[...] = x_ref[...]

    self.assertEmpty(self.check(kernel, lambda i, j, table: (i, 0), "pp", grid=(4, 1)))

  @parameterized.parameters(
    (lambda i, j, table: j == 0, "pa", []),
    (lambda i, j, table: j == 0, "pp", [1]),
    (lambda i, j, table: (i == 0) & (j == 0), "pa", [0]),
    (lambda i, j, table: i + j == 0, "aa", []),
    (lambda i, j, table: j == table[i], "pp", []),
    (lambda i, j, table: j >= 0, "pp", []),
  )
  def test_steps_that_share_scratch(self, starts, claims, axes):
    def kernel(table, x_ref, o_ref, total):
      @pl.when(starts(pl.program_id(0), pl.program_id(1), table))
      def _():
        total[...] = jnp.zeros_like(total)

      total[...] += x_ref[...]
      o_ref[...] = total[...]

    found = self.check(kernel, lambda i, j, table: (i, j), claims)
    self.assertEqual(found, [f"Grid axis {axis}" for axis in axes])


if __name__ == "__main__":
  absltest.main()
