"""Under `strict`, a call is refused, and a product is rounded, as on the chip."""

import functools
import os
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.tests.kernels import assert_equal, in_kernel, like

jax.config.update("jax_num_cpu_devices", 2)
os.environ["SMALTI_LIBTPU"] = "0"

_X = np.ones((24, 128), np.float32)


def _double(x_ref, o_ref):
  o_ref[...] = x_ref[...] * 2


def _by_rows(rows, **options):
  block = pl.BlockSpec((rows, 128), lambda i: (i, 0))
  return pl.pallas_call(
    _double, like(_X), grid=(24 // rows,), in_specs=[block], out_specs=block, **options
  )


class RefusalsTest(parameterized.TestCase):
  def setUp(self):
    self.enter_context(smalti.enabled("tpu-v5e", strict=True))

  @parameterized.parameters(False, True, pltpu.InterpretParams())
  def test_jaxs_own_error_whatever_interpreter_is_asked_for(self, interpret):
    with self.assertRaises(Exception) as theirs:
      jax.jit(_by_rows(3)).trace(_X).lower(lowering_platforms=("tpu",))
    for _ in range(2):
      with self.assertRaises(type(theirs.exception)) as ours:
        _by_rows(3, interpret=interpret)(_X)
      self.assertStartsWith(str(ours.exception), str(theirs.exception)[:80])
    assert_equal(_by_rows(8, interpret=interpret)(_X), 2 * _X)

  def test_what_ran_without_strict_is_not_reused(self):
    call = jax.jit(_by_rows(3))
    with smalti.enabled("tpu-v5e"):
      assert_equal(call(_X), 2 * _X)
    self.assertRaisesRegex(ValueError, "divisible", call, _X)

  def test_vmem(self):
    x = jax.ShapeDtypeStruct((4096, 1024), jnp.float32)
    want = r"^RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.* size 32.00M and limit 16"
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, want):
      jax.jit(pl.pallas_call(_double, x)).lower(x).compile()

  def test_vmem_limit_in_compiler_options(self):
    x = jax.ShapeDtypeStruct((4096, 1024), jnp.float32)
    call = pl.pallas_call(_double, x)
    room, tight = ({"xla_tpu_scoped_vmem_limit_kib": mib << 10} for mib in (40, 20))
    jax.jit(call, compiler_options=room).lower(x).compile()
    jax.jit(call).lower(x).compile(room)
    for first, then, limit in (None, None, 16), (tight, None, 20), (room, tight, 20):
      with self.assertRaisesRegex(jax.errors.JaxRuntimeError, f"and limit {limit}"):
        jax.jit(call, compiler_options=first).lower(x).compile(then)

  def test_what_xla_may_find_room_for_is_a_warning_at_the_kernel(self):
    x = jax.ShapeDtypeStruct((4096, 1024), jnp.float32)
    with self.assertWarnsRegex(UserWarning, "vmem-limit") as caught:
      jax.jit(lambda x: pl.pallas_call(_double, like(x))(x + 1) + 1).lower(x).compile()
    self.assertEqual(caught.filename, __file__)

  def test_a_rule_of_check_names_its_line(self):
    def kernel(i_ref, x_ref, o_ref):
      o_ref[...] = x_ref[:, pl.ds(i_ref[0], 128)]

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    line = f"strict_test.py:{kernel.__code__.co_firstlineno + 1}"
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, f"Mosaic failed.*128.*{line}"):
      pl.pallas_call(kernel, like(_X), in_specs=specs)(np.int32([0]), np.tile(_X, 2))

  def test_inside_transformations_and_a_mesh(self):
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    spec = jax.P("x")

    def mapped(rows):
      each = lambda x: lax.map(_by_rows(rows), x)
      return jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)

    x = np.stack([_X] * 4)
    with warnings.catch_warnings():
      warnings.simplefilter("error", UserWarning)
      assert_equal(jax.jit(mapped(8))(x), 2 * x)
    self.assertRaisesRegex(ValueError, "divisible", jax.jit(mapped(3)), x)

  def test_a_kernel_of_another_platform(self):
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "GPU kernel"):
      plgpu.kernel(_double, out_type=like(_X))(_X)

  def test_it_sanitizes(self):
    def kernel(x_ref, o_ref):
      o_ref[...] += x_ref[...]

    with self.assertRaisesRegex(Exception, "uninitialized"):
      pl.pallas_call(kernel, like(_X), interpret=True)(_X).block_until_ready()

  def test_it_needs_a_chip(self):
    self.assertRaisesRegex(ValueError, "needs one", smalti.enable, strict=True)

  def test_the_variable(self):
    with mock.patch.dict(os.environ, SMALTI_STRICT="1"), smalti.enabled("tpu-v6e"):
      self.assertRaisesRegex(ValueError, "divisible", _by_rows(3), _X)


def _bf16(x):
  return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def _tf32(x, to_integer):
  fraction, exponent = np.frexp(x.astype(np.float64))
  return np.ldexp(to_integer(fraction * 2**11), exponent - 11)


def _three_passes(a, b):
  (a0, a1), (b0, b1) = ((_bf16(x), _bf16(x - _bf16(x).astype("f4"))) for x in (a, b))
  return a0 @ b0 + a0 @ b1 + a1 @ b0


_MODELS = {
  "exact": lambda a, b: a.astype("f8") @ b,
  "bf16": lambda a, b: _bf16(a) @ _bf16(b),
  "three_passes": _three_passes,
  "tf32": lambda a, b: _tf32(a, np.round) @ _tf32(b, np.round),
  "cut_tf32": lambda a, b: _tf32(a, np.trunc) @ _tf32(b, np.trunc),
}
_A, _B = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)


class HostTest(parameterized.TestCase):
  @parameterized.product(chip=["tpu-v5e", "h100"], by_name=[False, True])
  def test_a_reference_on_the_host_is_exact(self, chip, by_name):
    a = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    exact = a.astype(np.float64) @ a
    with smalti.enabled(chip, strict=True):
      host = jax.local_devices(backend="cpu")[0]
      self.assertEqual((host.platform, host.device_kind, host.client.platform), ("cpu",) * 3)
      self.assertNoCommonElements(jax.devices("cpu"), jax.devices())
      for product in jnp.dot, jax.jit(lambda a, b: a @ b):
        with jax.default_device("cpu" if by_name else host):
          reference = product(a, a)
        self.assertEqual(reference.devices(), {host})
        self.assertLess(np.abs(reference - exact).max(), 1e-4)
        self.assertGreater(jnp.abs(product(a, a) - reference).max(), 1e-3)
    self.assertEqual(jax.devices("cpu"), jax.devices())

  def test_kernels_on_the_host(self):
    with smalti.enabled("tpu-v5e", strict=True):
      x = jax.device_put(_X, jax.devices("cpu")[1])
      with self.assertRaisesRegex(ValueError, "Only interpret mode"):
        _by_rows(8)(x)
      assert_equal(_by_rows(3, interpret=True)(x), 2 * _X)
      assert_equal(_by_rows(8)(jax.device_put(x, jax.devices()[0])), 2 * _X)
    with smalti.enabled("tpu-v5e"):
      mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
      specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x"), "check_vma": False}
      both = np.concatenate([_X, 3 * _X])
      assert_equal(jax.shard_map(_by_rows(8), mesh=mesh, **specs)(both), 2 * both)

  def test_products_of_symbolic_sizes(self):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n, n"), jnp.float32)
    with smalti.enabled("tpu-v5e", strict=True):
      exported = jax.export.export(jax.jit(lambda x: x @ x), platforms=["cpu"])(x)
    self.assertEqual(exported.out_avals[0].shape, x.shape)

  def test_a_product_that_names_bf16_gets_it_without_strict(self):
    a = np.full((8, 8), 1 + 2**-10, np.float32)
    with smalti.enabled("tpu-v5e"):
      assert_equal(jnp.dot(a, a, precision=lax.DotAlgorithmPreset.BF16_BF16_F32), a * 0 + 8)


class RoundingTest(parameterized.TestCase):
  def assert_rounded_as(self, got, model, a=_A, b=_B):
    errors = {name: np.abs(np.asarray(got) - f(a, b)).mean() for name, f in _MODELS.items()}
    self.assertEqual(min(errors, key=errors.get), model, errors)
    self.assertLess(errors[model], 1e-5)

  @parameterized.parameters(
    ("tpu-v5e", None, "bf16"),
    ("tpu-v5e", "high", "three_passes"),
    ("tpu-v5e", "highest", "exact"),
    ("tpu-v5e", "BF16_BF16_F32_X3", "three_passes"),
    ("tpu-v5e", "BF16_BF16_F32_X6", "exact"),
    ("h100", None, "tf32"),
    ("h100", "high", "tf32"),
    ("h100", "highest", "exact"),
    ("h100", "TF32_TF32_F32", "tf32"),
  )
  def test_outside_kernels(self, chip, precision, model):
    with smalti.enabled(chip, strict=True):
      self.assert_rounded_as(jnp.dot(_A, _B, precision=precision), model)
      with jax.default_matmul_precision(precision):
        self.assert_rounded_as(jnp.einsum("ik,kj->ij", _A, _B), model)

  @parameterized.parameters((None, "bf16"), ("highest", "exact"))
  def test_in_a_tpu_kernel(self, precision, model):
    with smalti.enabled("tpu-v5e", strict=True), jax.default_matmul_precision(precision):
      self.assert_rounded_as(in_kernel(jnp.dot)(_A, _B), model)

  def test_gradients_convolutions_and_ragged_dots(self):
    convolve = functools.partial(lax.conv, window_strides=(1,), padding="VALID")
    with smalti.enabled("tpu-v6e", strict=True):
      self.assert_rounded_as(jax.vjp(lambda b: _A.T @ b, _B)[1](_B)[0], "bf16")
      self.assert_rounded_as(convolve(_A[:, :, None], _B.T[:, :, None])[:, :, 0], "bf16")
      self.assert_rounded_as(lax.ragged_dot(_A, _B[None], np.int32([128])), "bf16")

  def test_wgmma_reads_no_low_bits(self):
    def kernel(a_ref, b_ref, o_ref, a, b, arrived):
      for source, target in (a_ref, a), (b_ref, b):
        plgpu.copy_gmem_to_smem(source, target, arrived)
        plgpu.barrier_wait(arrived)

      def product(acc):
        plgpu.wgmma(acc, a, b.transpose((1, 0)))
        return acc[...]

      o_ref[...] = pl.run_scoped(product, plgpu.ACC((128, 128)))

    tiled = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)
    scratch = [*[plgpu.SMEM(_A.shape, _A.dtype, transforms=tiled)] * 2, plgpu.Barrier()]
    with smalti.enabled("h100", strict=True):
      got = plgpu.kernel(kernel, out_type=like(_A), scratch_types=scratch)(_A, _B.T)
    self.assert_rounded_as(got, "cut_tf32")

  def test_infinities_stay(self):
    a = np.full((8, 8), np.inf, np.float32)
    with smalti.enabled("tpu-v5e", strict=True):
      assert_equal(jnp.dot(a, np.full((8, 8), 1.001, "f4")), a)

  def test_nothing_is_rounded_without_strict(self):
    with smalti.enabled("tpu-v5e", strict=True):
      jnp.dot(_A, _B)
    with smalti.enabled("tpu-v5e"):
      self.assert_rounded_as(jnp.dot(_A, _B), "exact")
      self.assert_rounded_as(in_kernel(jnp.dot)(_A, _B), "exact")


if __name__ == "__main__":
  absltest.main()
