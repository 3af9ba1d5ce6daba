"""Orbax saves and restores uneven arrays."""

import os
import pathlib
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from jax import P

import smalti
from smalti.xla_spmd.partition_test_util import assert_same, mesh, ramp

TREE = {"w": ramp(7, 5), "narrow": ramp(1, 3, dtype=jnp.bfloat16), "even": ramp(6, 2)}

# Smalti is loaded before Orbax here, and after it in the tests.
_KILLED_WHILE_SAVING = """
import os, signal, sys
import jax, numpy as np, smalti
jax.config.update("jax_num_cpu_devices", 3)
rows = jax.NamedSharding(jax.make_mesh((3,), ("x",)), jax.P("x"))
x = smalti.device_put(np.zeros((7, 5), "f"), rows)
import orbax.checkpoint as ocp
handler = ocp.type_handlers.get_type_handler(smalti.UnevenArray)
write = handler._write
async def write_and_die(array):
  await write(array)
  os.kill(os.getpid(), signal.SIGKILL)
handler._write = write_and_die
options = ocp.CheckpointManagerOptions(max_to_keep=1)
with ocp.CheckpointManager(sys.argv[1], options=options) as saver:
  saver.save(2, args=ocp.args.PyTreeSave({"w": x, "narrow": x, "even": x}))
"""

_WITHOUT_SMALTI = """
import sys
sys.modules["smalti"] = None
import jax, orbax.checkpoint as ocp
jax.config.update("jax_num_cpu_devices", 8)
w = ocp.StandardCheckpointer().restore(sys.argv[1])["w"]
print(isinstance(w, jax.Array), w.tolist())
"""


def sharding(spec, *shape):
  return jax.NamedSharding(mesh(*shape), spec)


def like(tree, where):
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)


def python(program, *args):
  env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
  command = [sys.executable, "-c", program, *args]
  return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


class CheckpointsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    self.path = self.folder / "checkpoint"
    self.tree = smalti.device_put(TREE, sharding(P("x"), 3, 2))

  def restore(self, target, **options):
    return ocp.StandardCheckpointer().restore(self.path, target, **options)

  @parameterized.product(use_ocdbt=(True, False), use_zarr3=(True, False))
  def test_by_shards_onto_another_mesh(self, **options):
    with mock.patch.object(smalti.UnevenArray, "__array__", side_effect=AssertionError):
      ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(self.path, self.tree)
      targets = [sharding(P("x"), 4), sharding(P("y", "x"), 2, 3), sharding(P(), 2)]
      restored = [self.restore(like(TREE, target)) for target in targets]
    for tree, target in zip(restored, targets):
      assert_same(tree, TREE)
      self.assertEqual(tree["w"].sharding, target)
    stored = ocp.PyTreeCheckpointer().metadata(self.path).item_metadata.tree["w"]
    self.assertEqual((stored.shape, stored.storage.chunk_shape), ((7, 5), (3, 5)))

  def test_opens_without_smalti(self):
    ocp.PyTreeCheckpointer().save(self.path, self.tree)
    done = python(_WITHOUT_SMALTI, self.path)
    self.assertEqual(done.stdout.strip(), f"True {TREE['w'].tolist()}", done.stderr)

  def test_standard_checkpointer(self):
    with ocp.StandardCheckpointer() as saver:
      saver.save(self.path, self.tree)
    restored = self.restore(jax.tree.map(ocp.utils.to_shape_dtype_struct, self.tree))
    self.assertIsInstance(restored["w"], smalti.UnevenArray)
    assert_same(restored, TREE)

  def test_another_shape_is_refused_unless_asked_for(self):
    ocp.PyTreeCheckpointer().save(self.path, {"w": self.tree["w"]})
    target = like({"w": ramp(8, 5)}, sharding(P("x"), 3))
    with self.assertRaisesRegex(ValueError, r"\(7, 5\), not \(8, 5\)"):
      self.restore(target)
    assert_same(self.restore(target, strict=False), {"w": np.pad(TREE["w"], [(0, 1), (0, 0)])})

  def test_keys_and_casts(self):
    keys = jax.random.split(jax.random.key(0), 5)
    tree = smalti.device_put({"keys": keys, "w": TREE["w"]}, sharding(P("x"), 3))
    save_args = {"keys": ocp.SaveArgs(), "w": ocp.SaveArgs(dtype=np.dtype(np.float16))}
    ocp.PyTreeCheckpointer().save(self.path, tree, save_args=save_args)
    restored = self.restore(like(tree, sharding(P("x"), 2)))
    self.assertTrue((restored["keys"] == keys).all())
    assert_same(restored["w"], TREE["w"])

  def test_donation_during_a_save(self):
    with ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler()) as saver:
      saver.save(self.path, self.tree)
      smalti.partition(lambda x: -x, donate_argnums=0)(self.tree["w"])
    assert_same(self.restore(like(TREE, sharding(P("x"), 2))), TREE)

  def test_a_save_that_is_killed_or_fails_leaves_the_previous_one(self):
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(self.folder, options=options) as saver:
      saver.save(1, args=ocp.args.PyTreeSave(self.tree))
    killed = python(_KILLED_WHILE_SAVING, self.folder)
    self.assertEqual(killed.returncode, -signal.SIGKILL, killed.stderr)
    handler = ocp.type_handlers.get_type_handler(smalti.UnevenArray)
    with (
      mock.patch.object(handler, "_write", side_effect=OSError("the disk is full")),
      self.assertRaisesRegex(OSError, "the disk is full"),
      ocp.CheckpointManager(self.folder, options=options) as saver,
    ):
      saver.save(3, args=ocp.args.PyTreeSave(self.tree))
    with ocp.CheckpointManager(self.folder) as reader:
      self.assertEqual(reader.all_steps(), [1])
      target = ocp.args.StandardRestore(like(TREE, sharding(P("x"), 2)))
      assert_same(reader.restore(1, args=target), TREE)


if __name__ == "__main__":
  absltest.main()
