"""JAX still goes through each place that Smalti patches, and every patch is undone."""

import contextlib
import functools
import sys
import types

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import custom_batching
from jax.experimental import pallas as pl
from jax.experimental import serialize_executable
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive

import smalti
from smalti.pallas.compat import interpreters, patches, probe
from smalti.pallas.compat import releases_test_util as releases

X = np.ones((8, 128), np.float32)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)


def copy(x_ref, o_ref):
  o_ref[...] = x_ref[...]


def grid_call(x=X, interpret=True):
  return pl.pallas_call(copy, LIKE_X, interpret=interpret)(x)


def mesh_call(x=X):
  mesh = releases.tensor_core_mesh("core", num_cores=1)
  return pl.kernel(lambda *_: None, LIKE_X, mesh=mesh, interpret=True)(x)


def mesh_call_on_a_ref():
  jax.jit(lambda x: mesh_call(jax.new_ref(x)))(X)


def eagerly(call):
  """Binds the primitive itself, as JAX's search for a NaN does."""

  def run():
    jaxpr = jax.make_jaxpr(call)(X)
    while not (eqn := jaxpr.eqns[-1]).primitive.name.endswith(("pallas_call", "mpmd_map")):
      jaxpr = eqn.params["jaxpr"]
    eqn.primitive.bind(X, **eqn.params)

  return run


def pinning():
  pin, unpin = (probe.require(f"jax._src.state.primitives:{name}") for name in ("pin", "unpin"))
  jax.jit(lambda x: unpin(pin(x))).lower(X)


def backward_pass():
  f = jax.custom_vjp(lambda x: x)
  f.defvjp(lambda x: (x, None), lambda _, g: (g,))
  jax.grad(f)(1.0)


def round_trip():
  compiled = jax.jit(lambda x: x).lower(X).compile()
  serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))


def invalid_value():
  with jax.debug_nans(True):
    jax.jit(lambda x: x / x)(np.float32(0))


# For each patch of functions, programs that between them should reach all its places.
PROGRAMS = {
  "KERNEL_LOWERING": [grid_call, mesh_call],
  "ACCELERATOR_LOWERING": [grid_call, mesh_call],
  "KERNEL_EFFECTS": [grid_call, mesh_call],
  "EAGER_KERNEL": [eagerly(grid_call), eagerly(mesh_call)],
  "KERNEL_DISCHARGE": [mesh_call_on_a_ref],
  "INTERPRETER_EFFECTS": [grid_call],
  "MODULE_LOWERING": [grid_call],
  "PROGRAM_LOWERING": [grid_call],
  "PROGRAM_COMPILATION": [grid_call],
  "EXECUTABLE_LOADING": [round_trip],
  "EAGER_CUSTOM_VMAP": [lambda: custom_batching.sequential_vmap(lambda x: x)(X)],
  "NAN_SEARCH": [invalid_value],
  "DEBUGGER_FRAMES": [lambda: jax.make_jaxpr(jax.debug.breakpoint)()],
  "PIN_LOWERING": [pinning],
  "PINNED_TYPE": [pinning],
  "NEW_JAXPR": [lambda: jax.make_jaxpr(lambda x: x)(X)],
  "BACKWARD_RULE": [backward_pass],
  "PRODUCT_LOWERING": [
    lambda: jax.lax.dot(X, X.T),
    lambda: jax.lax.conv(X[None], X[None], (1,), "SAME"),
  ],
  "BACKEND_NAMES": [lambda: jax.devices("tpu")],
  "DEVICE_LIST": [jax.devices],
  "LOCAL_DEVICES": [lambda: jax.local_devices()],
  "DEFAULT_DEVICE": [lambda: jax.jit(lambda x: x)(np.float32(0))],
}


class Reached(BaseException):
  pass


def reach(*_, **__):
  raise Reached


class PlacesTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    jax.clear_caches()
    self.addCleanup(patches.undo, patches.TABLE.values())

  def test_each_patch_has_a_test(self):
    others = [name for name in patches.TABLE if name not in PROGRAMS]
    self.assertEmpty([name for name in others if not hasattr(self, f"test_{name.lower()}")])

  @parameterized.parameters(*PROGRAMS)
  def test_jax_calls_what_is_in_each_place(self, name):
    patch = patches.TABLE[name]
    for wanted in patch.places():
      jax.clear_caches()
      patch.apply(lambda place, original: reach if place == wanted else original)
      with self.assertRaises(Reached, msg=f"JAX no longer goes through {wanted.key}"):
        for program in PROGRAMS[name]:
          with contextlib.suppress(Exception):  # Without Smalti, a CPU cannot run them all.
            program()
      patch.undo()

  def test_result_types(self):
    patches.RESULT_TYPES.apply(lambda *_: property(reach))
    self.assertRaises(Reached, jax.eval_shape, grid_call)
    self.assertRaises(Reached, jax.jit(grid_call).eval_shape)

  def test_uncached_primitives(self):
    asked = type("Asked", (), {"__contains__": reach})()
    patches.UNCACHED_PRIMITIVES.apply(lambda *_: asked)
    self.assertRaises(Reached, grid_call)

  def assertLeavesItsRaceState(self, patch, run):
    (place,) = patch.places()
    self.addCleanup(place.restore, place.held())
    place.replace(None)
    jax.block_until_ready(run())
    self.assertIs(place.held().races_found, False)

  def test_tpu_races(self):
    params = pltpu.InterpretParams(detect_races=True)
    self.assertLeavesItsRaceState(patches.TPU_RACES, lambda: grid_call(interpret=params))

  def test_gpu_races(self):
    params = interpreters.gpu_parameters(detect_races=True)
    self.assertLeavesItsRaceState(
      patches.GPU_RACES, lambda: plgpu.kernel(copy, out_type=LIKE_X, interpret=params)(X)
    )

  def test_device_answers(self):
    mesh = jax.make_mesh((1,), ("x",))
    objects = jax.devices()[0], jax.devices()[0].client, mesh.abstract_mesh.abstract_device
    self.assertCountEqual(map(type, objects), {p.owner for p in patches.DEVICE_ANSWERS.places()})
    with smalti.enabled("h100"):
      self.assertEqual([each.platform for each in objects], ["gpu"] * 3)

  def test_cuda_versions(self):
    kernels = probe.require("jax.experimental.pallas.ops.gpu.attention_mgpu")
    if kernels.cuda_versions is not None:
      self.skipTest("this machine has CUDA")
    self.assertIn(kernels, [place.owner for place in patches.CUDA_VERSIONS.places()])


def is_ours(thing):
  thing = getattr(thing, "rule", thing) if type(thing).__name__ == "LoweringRuleEntry" else thing
  while isinstance(thing, (functools.partial, staticmethod, classmethod)):
    thing = thing.func if isinstance(thing, functools.partial) else thing.__func__
  kind = thing if isinstance(thing, (type, types.FunctionType)) else type(thing)
  return str(kind.__module__).startswith("smalti.")


def traces_of_smalti():
  """Where JAX holds our code: in its modules, and in their tables, classes and primitives."""
  found = set()

  def search(holder, path, depth):
    for key, value in list(holder.items()):
      if is_ours(key) or (isinstance(key, Primitive) and key.name.startswith("smalti")):
        continue  # What Smalti registers for primitives and types of its own changes nothing.
      if is_ours(value):
        found.add(f"{path}.{key}")
      elif depth and isinstance(value, dict):
        search(value, f"{path}.{key}", depth - 1)
      elif depth == 2 and isinstance(value, (type, Primitive)):
        search(vars(value), f"{path}.{key}", 0)

  for name, module in list(sys.modules.items()):
    if name.startswith(("jax.", "jaxlib.")):
      search({k: v for k, v in vars(module).items() if k != "__builtins__"}, name, 2)
  return found


class UndoingTest(parameterized.TestCase):
  def state(self):
    return [(place, place.held()) for row in patches.TABLE.values() for place in row.places()]

  @parameterized.parameters("tpu-v5e", "h100", None)
  def test_disable_leaves_nothing_behind(self, chip):
    before = self.state()
    smalti.enable(chip, fallback=True)
    self.addCleanup(smalti.disable)
    grid_call(interpret=pltpu.InterpretParams(detect_races=True))
    self.assertContainsSubset(
      ["jax._src.pallas.core.get_interpret_effects", "jax._src.pallas.mpmd.mpmd_map_p.impl"],
      traces_of_smalti(),
    )
    smalti.disable()
    self.assertEmpty(traces_of_smalti())
    self.assertEqual(self.state(), before)

  def test_the_race_flag_returns_with_an_executable_that_is_reused(self):
    (place,) = patches.TPU_RACES.places()
    run = jax.jit(lambda: grid_call(interpret=pltpu.InterpretParams(detect_races=True)))
    for _ in range(2):
      with smalti.enabled():
        run().block_until_ready()
        self.assertIs(place.held().races_found, False)

  def test_another_librarys_wrapper_stays(self):
    (place,) = patches.INTERPRETER_EFFECTS.places()
    self.addCleanup(place.restore, place.held())
    with smalti.enabled():
      theirs = functools.partial(place.original())
      place.replace(theirs)
    self.assertIs(place.held(), theirs)
    self.assertNotEmpty(theirs(pltpu.InterpretParams()))


if __name__ == "__main__":
  absltest.main()
