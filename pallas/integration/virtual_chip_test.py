"""Tests of what a virtual chip answers, and of what it must leave alone."""

import importlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import layout, mesh_utils
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.extend import backend
from jax.sharding import PartitionSpec as P

import smalti
from smalti.pallas import chips
from smalti.pallas.compat import modules
from smalti.pallas.compat import releases_test_util as releases
from smalti.pallas.integration import virtual_chip

jax.config.update("jax_num_cpu_devices", 8)


class AnswersTest(parameterized.TestCase):
  @parameterized.parameters(*chips.CHIPS)
  def test_devices(self, name):
    chip, cpus, default_backend = chips.CHIPS[name], jax.devices(), jax.default_backend
    with smalti.enabled(name):
      self.assertEqual(default_backend(), chip.platform)
      self.assertEqual(backend.get_backend().platform, chip.platform)
      self.assertEqual(jax.devices(chip.platform), cpus)
      self.assertEqual(jax.local_devices(backend=chip.platform), cpus)
      self.assertEqual(jax.device_count(chip.platform), 8)
      with self.assertRaises(RuntimeError):
        jax.devices("gpu" if chip.platform == "tpu" else "tpu")
      device = backend.get_default_device()
      self.assertEqual((device.platform, device.device_kind), (chip.platform, chip.device_kind))
      self.assertEqual((device.num_cores, device.core_count), (chip.cores, chip.cores))
      self.assertEqual(virtual_chip.real_platform(device), "cpu")
      self.assertEqual(pltpu.is_tpu_device(), name in [f"tpu-{v}" for v in pltpu.ChipVersion])
      self.assertEqual(hasattr(device, "compute_capability"), chip.platform == "gpu")

  @parameterized.parameters(("tpu-v4", 4), ("tpu-v5e", 5), ("tpu-v5p", 5), ("tpu-v6e", 6))
  def test_shipped_tpu_kernels_parse_the_kind(self, name, generation):
    ops = "jax.experimental.pallas.ops.tpu."
    megablox = importlib.import_module(ops + "megablox.common")
    ragged = importlib.import_module(ops + "ragged_paged_attention.tuned_block_sizes")
    with smalti.enabled(name):
      self.assertEqual(megablox.tpu_generation(), generation)
      self.assertEqual(ragged.get_tpu_version(), generation)

  def test_shipped_gpu_kernels_see_cuda(self):
    with smalti.enabled("b200"):
      attention = importlib.import_module("jax.experimental.pallas.ops.gpu.attention_mgpu")
      self.assertEqual(attention.cuda_versions.cuda_runtime_get_version(), 13000)
    self.assertIsNone(attention.cuda_versions)
    with smalti.enabled("h100"):
      self.assertEqual(attention.cuda_versions.cuda_runtime_get_version(), 13000)

  @releases.needs("jax.experimental.mosaic.gpu.utils:BLACKWELL")
  def test_mosaic_gpu_infers_the_architecture(self):
    utils = importlib.import_module("jax.experimental.mosaic.gpu.utils")
    for name, architecture in ("b200", utils.BLACKWELL), ("h100", utils.HOPPER):
      with smalti.enabled(name):
        self.assertEqual(utils.get_arch(), architecture)

  def test_a_mesh_follows_the_chip(self):
    mesh = jax.make_mesh((8,), ("x",))
    x = jax.device_put(np.zeros(8, np.int32), jax.NamedSharding(mesh, P("x")))
    generation = jax.jit(
      jax.shard_map(
        lambda x: x + (pltpu.get_tpu_info().generation if pltpu.is_tpu_device() else 0),
        mesh=mesh,
        out_specs=P("x"),
      )
    )
    for name, expected in (("tpu-v4", 4), ("tpu-v6e", 6), (None, 0)):
      with smalti.enabled(name):
        np.testing.assert_array_equal(generation(x), np.full(8, expected))

  def test_a_deliberate_abstract_target_is_kept(self):
    target = jax.sharding.AbstractDevice("TPU v4", 2, "tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=target)
    with smalti.enabled("tpu-v6e"), jax.sharding.use_abstract_mesh(mesh):
      self.assertEqual(pltpu.get_tpu_info().generation, 4)

  @parameterized.parameters(
    ("tpu-7x", [0, 1, 0, 1], [0, 0, 1, 1]), ("tpu-v5p", [0] * 4, [0, 1, 2, 3])
  )
  def test_cores_pair_up(self, name, cores, chips_along_x):
    with smalti.enabled(name):
      self.assertEqual([d.core_on_chip for d in jax.devices()[:4]], cores)
      self.assertEqual([d.coords[0] for d in jax.devices()[:4]], chips_along_x)

  @parameterized.parameters(("a100", "8.0"), ("h200", "9.0"), ("b300", "10.3"))
  def test_compute_capability(self, name, capability):
    with smalti.enabled(name):
      self.assertEqual(jax.devices()[0].compute_capability, capability)

  def test_memory_stats(self):
    device = jax.devices()[3]
    with smalti.enabled("tpu-v6e"):
      before = device.memory_stats()
      rows = jax.NamedSharding(jax.make_mesh((8,), ("x",)), P("x"))
      x = jax.device_put(np.zeros((8, 1000), np.float32), rows)
      self.assertEqual(device.memory_stats()["bytes_in_use"], before["bytes_in_use"] + 4000)
      x.delete()
      after = device.memory_stats()
      self.assertEqual(after["bytes_limit"], pltpu.get_tpu_info().hbm_capacity_bytes)
    self.assertEqual(after["bytes_in_use"], before["bytes_in_use"])
    self.assertGreaterEqual(after["peak_bytes_in_use"], before["bytes_in_use"] + 4000)
    self.assertIsNone(device.memory_stats())


def _double(x_ref, o_ref):
  o_ref[...] = 2 * x_ref[...]


_X = np.ones((8, 128), np.float32)
_LIKE_X = jax.ShapeDtypeStruct(_X.shape, _X.dtype)


_TPU_TARGET = "tpu_custom_call" if modules.tolerates_own_tpu_calls() else "smalti_kernel"


class AroundKernelsTest(parameterized.TestCase):
  @parameterized.parameters(
    ("tpu-v5e", pl.pallas_call, {}, _TPU_TARGET),
    ("h100", plgpu.kernel, {}, "mosaic_gpu_v2"),
    ("a100", pl.pallas_call, {}, "__gpu$xla.gpu.triton"),
    ("tpu-v5e", pl.pallas_call, {"interpret": True}, "smalti_kernel"),
    (None, pl.pallas_call, {}, "smalti_kernel"),
  )
  def test_target(self, chip, make, options, target):
    result = {"out_type" if make is plgpu.kernel else "out_shape": _LIKE_X}
    with smalti.enabled(chip):
      lowered = jax.jit(make(_double, **result, **options)).lower(_X)
    compiled = lowered.compile()
    (line,) = (line for line in compiled.as_text().splitlines() if " custom-call(" in line)
    self.assertIn(f'custom_call_target="{target}"', line)
    self.assertIn('smalti = "kernel"', line)
    np.testing.assert_array_equal(compiled(_X), 2)

  def test_a_call_has_only_the_operands_that_it_has_on_the_chip(self):
    f = jax.jit(pl.pallas_call(lambda x_ref, o_ref: None, _LIKE_X))
    with smalti.enabled("tpu-v5e"):
      self.assertIn(f"@{_TPU_TARGET}(%arg0)", f.lower(_X).as_text())
      np.testing.assert_array_equal(f(_X), np.nan)

  def test_name_and_metadata_on_several_devices(self):
    call = pl.pallas_call(_double, _LIKE_X, name="twice", metadata={"version": "3"})
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    f = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=P(), out_specs=P("x"), check_vma=False))
    with smalti.enabled("tpu-v5e"):
      (line,) = (line for line in f.lower(_X).as_text().splitlines() if f"@{_TPU_TARGET}" in line)
      np.testing.assert_array_equal(f(_X), np.full((16, 128), 2))
    self.assertIn('kernel_name = "twice"', line)
    self.assertRegex(line, "kernel_metadata = .*version.*3")

  @parameterized.parameters(
    ("tpu-v6e", {"xla_tpu_scoped_vmem_limit_kib": "65536", "xla_jf_spmd_threshold_for_x": 1}),
    ("tpu-v6e", {"xla_enable_async_all_gather": True, "xla_cpu_enable_fast_math": False}),
    ("h100", {"xla_gpu_enable_latency_hiding_scheduler": True, "xla_gpu_autotune_level": 0}),
  )
  def test_compiler_options(self, chip, options):
    with smalti.enabled(chip):
      np.testing.assert_array_equal(jax.jit(lambda x: x + 1, compiler_options=options)(_X), 2)
      np.testing.assert_array_equal(jax.jit(lambda x: x + 1).lower(_X).compile(options)(_X), 2)

  @parameterized.parameters(
    ("h100", False, "TF32_TF32_F32", 1 + 2**-12),
    ("h100", False, "BF16_BF16_F32_X9", 1 + 2**-12),
    ("h100", True, "TF32_TF32_F32", 1),
    ("tpu-v5e", True, "BF16_BF16_F32", 1),
  )
  def test_algorithms_of_products(self, chip, strict, algorithm, want):
    x = np.full((2, 2), 1 + 2**-12, np.float32)
    with smalti.enabled(chip, strict=strict):
      np.testing.assert_array_equal(jnp.dot(x, np.eye(2, dtype="f4"), precision=algorithm), want)

  @parameterized.parameters(
    ("tpu-v6e", {"xla_cpu_no_such_thing": 1}),
    ("tpu-v6e", {"xla_tpu_scoped_vmem_limit_kib": "64M"}),
    ("h100", {"xla_tpu_scoped_vmem_limit_kib": 1}),
    (None, {"xla_tpu_scoped_vmem_limit_kib": 1}),
  )
  def test_options_that_the_chip_would_refuse(self, chip, options):
    with smalti.enabled(chip), self.assertRaisesRegex(Exception, *options):
      jax.jit(lambda x: x + 1, compiler_options=options)(_X)


class JaxStillSeesACpuTest(parameterized.TestCase):
  @parameterized.parameters(*chips.CHIPS)
  def test_meshes(self, name):
    before = jax.make_mesh((2, 4), ("x", "y"))
    with smalti.enabled(name):
      self.assertEqual(jax.make_mesh((2, 4), ("x", "y")), before)
      self.assertEqual(mesh_utils.create_device_mesh((4, 2)).shape, (4, 2))
      made = jax.make_mesh((3,), (name,)).abstract_mesh
      pickled = pickle.dumps(made)
    self.assertEqual(made.abstract_device.device_kind, "cpu")
    self.assertEqual(pickle.loads(pickled), made)

  @parameterized.parameters("tpu-v5e", "h100")
  def test_ordinary_programs(self, name):
    a = np.eye(8, dtype=np.float32) * 2
    with smalti.enabled(name):
      np.testing.assert_allclose(jnp.linalg.inv(a), a / 4)
      np.testing.assert_array_equal(np.from_dlpack(jnp.asarray(a)), a)
      np.testing.assert_array_equal(jnp.asarray(memoryview(a)), a)
      if releases.has("jax.experimental.layout:Layout.for_array"):
        self.assertEqual(layout.Layout.for_array(jnp.asarray(a)).tiling, ())
      self.assertEqual(jax.lax.platform_dependent(cpu=lambda: 1, default=lambda: 2), 1)
      self.assertEqual(jax.export.export(jax.jit(jnp.sin))(a).platforms, ("cpu",))
      with jax.default_device(jax.default_backend()), jax.set_mesh(jax.make_mesh((8,), ("x",))):
        total = jax.shard_map(lambda x: jax.lax.psum(x, "x"), out_specs=P())
        np.testing.assert_array_equal(total(jax.device_put(a, P("x"))), np.full((1, 8), 2))

  def test_lowering_for_the_real_chip(self):
    with smalti.enabled("tpu-v5e"):
      traced = jax.jit(jnp.linalg.cholesky).trace(np.eye(2, dtype=np.float32))
      self.assertIn("lapack", traced.lower().as_text())
      self.assertNotIn("lapack", traced.lower(lowering_platforms=("tpu",)).as_text())

  @parameterized.parameters(("tpu-v5e", "tpu"), ("h100", "gpu"))
  def test_disable_restores_everything(self, name, platform):
    device = jax.devices()[0]
    with smalti.enabled(name):
      jax.local_devices(backend=platform)
    self.assertEqual((device.platform, device.device_kind), ("cpu", "cpu"))
    self.assertFalse(hasattr(device, "num_cores"))
    for query in (jax.devices, jax.local_devices, jax.process_count):
      with self.assertRaises(RuntimeError):
        query(backend=platform)
    with self.assertRaises(ValueError):
      pltpu.get_tpu_info()


if __name__ == "__main__":
  absltest.main()
