"""Tests of what a virtual chip answers, and of what it must leave alone."""

import importlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import layout, mesh_utils
from jax.experimental.pallas import tpu as pltpu
from jax.extend import backend
from jax.sharding import PartitionSpec as P

import smalti
from smalti.pallas import chips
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
      self.assertEqual(pltpu.is_tpu_device(), chip.platform == "tpu")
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
      utils = importlib.import_module("jax.experimental.mosaic.gpu.utils")
      self.assertEqual(utils.get_arch(), utils.BLACKWELL)
      self.assertEqual(attention.cuda_versions.cuda_runtime_get_version(), 13000)
    self.assertIsNone(attention.cuda_versions)
    with smalti.enabled("h100"):
      self.assertEqual(utils.get_arch(), utils.HOPPER)
      self.assertEqual(attention.cuda_versions.cuda_runtime_get_version(), 13000)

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
