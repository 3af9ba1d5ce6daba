import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti

X = jax.ShapeDtypeStruct((1024, 128), jnp.int32)
KIB = 256  # In words.


def words(*shape, space=pltpu.VMEM):
  return space(shape, jnp.int32)


def function(body, scratch, scalar=False, x=X, **options):
  def call(x):
    mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
    mesh = plsc.ScalarSubcoreMesh(axis_name="core") if scalar else mesh
    params = pltpu.CompilerParams(**options)
    return pl.kernel(body, x, mesh=mesh, scratch_types=scratch, compiler_params=params)(x)

  return call


def findings(body, scratch=(), chip="tpu-v6e", x=X, **options):
  report = smalti.check(function(body, scratch, x=x, **options), x, chip=chip)
  return [(d.severity, d.code) for d in report.diagnostics]


def copy(x_ref, o_ref, *_):
  pltpu.sync_copy(x_ref, o_ref)


class MemoryTest(parameterized.TestCase):
  @parameterized.parameters(
    ("tpu-v6e", [words(250 * KIB)], None),
    ("tpu-v6e", [words(250 * KIB), words(7 * KIB)], "vmem-limit"),
    ("tpu-7x", [words(250 * KIB), words(7 * KIB)], None),
    ("tpu-v6e", [words(1024, 8)], "vmem-limit"),  # It is padded to 128 columns.
    ("tpu-v6e", [words(4000 * KIB, space=pltpu.VMEM_SHARED)], None),
    ("tpu-v6e", [words(4000 * KIB, space=pltpu.VMEM_SHARED), words(7 * KIB)], "vmem-limit"),
    ("tpu-v6e", [words(1024 * KIB, space=pltpu.SMEM)], "smem-limit"),
  )
  def test_scratch(self, chip, scratch, code):
    self.assertEqual(findings(copy, scratch, chip), [("error", code)] if code else [])

  def test_narrow_tiles(self):
    self.assertEmpty(findings(copy, [words(1024, 8)], use_tc_tiling_on_sc=False))

  @parameterized.parameters((64, []), (256, [("error", "vmem-limit")]))
  def test_buffers_of_a_pipeline(self, rows, want):
    def body(x_ref, o_ref):
      spec = pl.BlockSpec((rows, 128), lambda i: (i, 0))
      pltpu.emit_pipeline(lambda x, o: None, grid=(4,), in_specs=spec, out_specs=spec)(x_ref, o_ref)

    self.assertEqual(findings(body), want)

  def test_scope_in_a_parallel_loop(self):
    def body(x_ref, o_ref):
      @plsc.parallel_loop(0, 2)
      def _(_):
        pl.run_scoped(lambda own: pltpu.sync_copy(x_ref, own), words(*X.shape))

    self.assertEqual(findings(body), [("error", "vmem-limit")])

  def test_strict(self):
    with smalti.enabled("tpu-v6e", strict=True), self.assertRaisesRegex(Exception, "of VMEM"):
      function(copy, [words(300 * KIB)])(jnp.zeros(X.shape, X.dtype))


class OperationsTest(parameterized.TestCase):
  @parameterized.parameters(
    ("tpu-v6e", False, []),
    ("tpu-7x", False, [("error", "vector-shape")]),
    ("tpu-7x", True, []),
  )
  def test_vector_shapes(self, chip, needs_layout_passes, want):
    def body(x_ref, o_ref, total):
      total[0] = jnp.full(8, total[0]).sum()

    scratch = [words(1, space=pltpu.SMEM)]
    found = findings(body, scratch, chip, needs_layout_passes=needs_layout_passes)
    self.assertEqual(sorted(set(found)), want)

  def test_scalar_subcores(self):
    def vectors(x_ref, o_ref, total):
      total[0] = (jnp.full(8, total[0]) + 1)[0]

    scratch = [words(1, space=pltpu.SMEM)]
    self.assertIn(("error", "vector-shape"), findings(vectors, scratch, scalar=True))
    barrier = findings(lambda *_: plsc.subcore_barrier(), scalar=True)
    self.assertEqual(barrier, [("error", "instruction")])

  @parameterized.parameters(
    (128, jnp.float32, []),
    (32, jnp.float32, [("warning", "copy-alignment")]),
    (128, jnp.bfloat16, [("warning", "dtype")]),
  )
  def test_gathers(self, width, dtype, want):
    def body(x_ref, o_ref, ids, rows):
      pltpu.sync_copy(x_ref.at[ids], rows)

    x, scratch = jax.ShapeDtypeStruct((64, width), dtype), [words(8), pltpu.VMEM((8, width), dtype)]
    self.assertEqual(findings(body, scratch, x=x), want)


if __name__ == "__main__":
  absltest.main()
