"""Calls that pass an interpreter's parameters behave as they do in that interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.cpu.reports import SanitizerTestCase, line, run
from smalti.tests.gpu import kernels as gpu
from smalti.tests.jax_internals import InterpretGPUParams, dispatch, tpu_interpreter
from smalti.tests.kernels import assert_equal, like, ramp

jax.config.update("jax_num_cpu_devices", 2)

X = ramp(20, 128)
ANY, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
DMA = pltpu.SemaphoreType.DMA


def new_memory(params, dtype=np.float32):
  """Returns scratch, padding and a part of its output as it finds them."""

  def kernel(x_ref, padded, scratch_out, half, scratch):
    padded[...], scratch_out[...] = x_ref[...], scratch[...]
    pltpu.sync_copy(x_ref.at[:4], half.at[:4])

  x, out = X.astype(dtype), jax.ShapeDtypeStruct((24, 128), dtype)
  options = {"in_specs": [ROWS], "out_specs": [ROWS, ROWS, ANY], "interpret": params}
  scratch = [pltpu.VMEM((8, 128), dtype)]
  return run(pl.pallas_call(kernel, [out] * 3, grid=(3,), scratch_shapes=scratch, **options), x)


def stray_load(params):
  def kernel(x_ref, o_ref):
    o_ref[...] = x_ref[pl.ds(8 * pl.program_id(0), 8)]

  return run(
    pl.pallas_call(kernel, like(ramp(32, 128)), grid=(4,), out_specs=ROWS, interpret=params), X
  )


def stray_copy(params):
  def kernel(x_ref, o_ref):
    pltpu.sync_copy(x_ref.at[pl.ds(8 * pl.program_id(0), 8)], o_ref)

  options = {"in_specs": [ANY], "out_specs": ROWS, "interpret": params}
  return run(pl.pallas_call(kernel, like(ramp(32, 128)), grid=(4,), **options), X)


def stray_block(params):
  def kernel(x_ref, o_ref):
    o_ref[...] = x_ref[...]

  options = {"in_specs": [ROWS], "out_specs": ROWS, "interpret": params}
  return run(pl.pallas_call(kernel, like(ramp(32, 128)), grid=(4,), **options), X)


def stray_discarded(params):
  def kernel(at, o_ref):
    o_ref[0] = jnp.where(at[0] < 1, at[at[0]], 5)

  options = {"in_specs": [SMEM], "out_specs": SMEM, "interpret": params}
  return run(pl.pallas_call(kernel, like(np.int32([0])), **options), np.int32([3]))


def beyond_a_view(params):
  def kernel(x_ref, o_ref):
    o_ref[...] = x_ref.at[pl.ds(0, 8)][pl.ds(4 + pl.program_id(0), 8)]

  return run(pl.pallas_call(kernel, like(X[:8]), grid=(1,), interpret=params), X)


def write_beyond_a_view(params):
  def kernel(x_ref, o_ref):
    o_ref[...] = x_ref[...]
    o_ref.at[pl.ds(0, 8)][pl.ds(4 + pl.program_id(0), 8)] = x_ref[:8]

  return run(pl.pallas_call(kernel, like(X), grid=(1,), interpret=params), X)


def into_the_padding(params, start, copy=False):
  """`X` has 20 rows, and its buffer 24."""

  def kernel(x_ref, o_ref, seen):
    window = pl.ds(start + pl.program_id(0), 8)
    o_ref[...] = x_ref[...]
    if copy:
      pltpu.sync_copy(x_ref.at[:8], o_ref.at[window])
    else:
      o_ref[window] = x_ref[:8]
    seen[...] = o_ref[window]

  device = jax.sharding.AbstractDevice(device_kind="TPU v5e", num_cores=1, platform="tpu")
  with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
    return run(pl.pallas_call(kernel, like([X, X[:8]]), grid=(1,), interpret=params), X)


def race(params):
  def kernel(x_ref, o_ref, scratch, sem):
    copy = pltpu.async_copy(x_ref, scratch, sem)
    scratch[...] = x_ref[...]
    copy.wait()
    o_ref[...] = scratch[...]

  scratch = [pltpu.VMEM.like(X), DMA]
  return run(pl.pallas_call(kernel, like(X), scratch_shapes=scratch, interpret=params), X)


def false_claims(params):
  def kernel(x_ref, o_ref, sem):
    o_ref[...] = x_ref[pl.ds(pl.multiple_of(pl.program_id(0) + 1, 8), 8)]
    pl.semaphore_signal(sem)

  options = {"scratch_shapes": [pltpu.SemaphoreType.REGULAR], "interpret": params}
  return run(pl.pallas_call(kernel, like(X[:8]), grid=(1,), **options), X)


def revisit(params):
  def kernel(o_ref):
    o_ref[...] = jnp.ones_like(o_ref)

  spec = pl.BlockSpec((8, 128), lambda i: (i % 2, 0))
  return run(pl.pallas_call(kernel, like(X[:16]), grid=(3,), out_specs=spec, interpret=params))


def remote_half(params):
  def kernel(x_ref, o_ref, inbox, sems):
    other = {"x": 1 - jax.lax.axis_index("x")}
    pltpu.async_remote_copy(x_ref.at[:4], inbox.at[:4], sems.at[0], sems.at[1], other).wait()
    o_ref[...] = inbox[...]

  scratch = [pltpu.VMEM.like(X[:10]), DMA((2,))]
  one = pl.pallas_call(kernel, like(X[:10]), scratch_shapes=scratch, interpret=params)
  specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x"), "check_vma": False}
  return run(jax.shard_map(one, mesh=jax.sharding.Mesh(jax.devices()[:2], ("x",)), **specs), X)


def outcome(program, params, **options):
  """Its results, or None if it fails."""
  try:
    return jax.tree.map(np.asarray, program(params, **options))
  except jax.errors.JaxRuntimeError:
    return None


ZERO, LENIENT = {"uninitialized_memory": "zero"}, {"out_of_bounds_reads": "uninitialized"}
CAN_RAISE = releases.has("pltpu.InterpretParams(on_race)")  # Or a race is only a warning.
WARN = {"detect_races": True} | ({"on_race": "warn"} if CAN_RAISE else {})
PADDED = {"buffer_bounds": "padded"}
STRAYS = stray_load, stray_copy, stray_block, stray_discarded


class AgainstJaxTest(parameterized.TestCase):
  @parameterized.parameters(
    *((new_memory, {}, False, {"dtype": t}) for t in (np.float32, jnp.bfloat16, np.int32)),
    (new_memory, ZERO, False),
    (remote_half, {"detect_races": True}, False),
    *((program, {}, True) for program in STRAYS),
    *((program, LENIENT, False) for program in STRAYS),
    (stray_load, LENIENT | ZERO, False),
    (beyond_a_view, {}, False),
    (write_beyond_a_view, {}, False),
    (into_the_padding, {}, True, {"start": 16}),
    (into_the_padding, PADDED, False, {"start": 16}),
    (into_the_padding, PADDED, False, {"start": 16, "copy": True}),
    (into_the_padding, PADDED, True, {"start": 17}),
    (into_the_padding, PADDED | LENIENT, True, {"start": 17}),
    (race, {}, False),
    (race, {"detect_races": True}, CAN_RAISE),
    (false_claims, {"detect_races": True}, False),
    (revisit, {}, True),
  )
  def test_same_outcome(self, program, fields, fails, options={}):  # noqa: B006
    params = pltpu.InterpretParams(**fields)
    with smalti.enabled("tpu-v5e"):
      ours = outcome(program, params, **options)
    try:
      theirs = outcome(program, params, **options)
    finally:
      pltpu.reset_tpu_interpret_mode_state()
      dispatch.runtime_tokens.clear()  # Or its error would fail the next call too.
    self.assertEqual((ours is None, theirs is None), (fails, fails))
    floats = lambda tree: jax.tree.map(lambda x: x.astype(float), tree)  # noqa: E731
    assert_equal(floats(ours), floats(theirs))


class ReportsTest(SanitizerTestCase):
  sanitize = False

  def test_stray_read(self):
    with self.reports("out of bounds read of `x_ref`: [16:24, 0:128]", "grid position (2)"):
      stray_load(pltpu.InterpretParams())

  @releases.needs("pltpu.InterpretParams(on_race)")
  def test_forced_mode(self):
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
      with self.reports("race", "`scratch`"):
        race(False)

  def test_warning_sets_the_interpreters_flag(self):
    params = pltpu.InterpretParams(**WARN)
    assert_equal(race(params), X)
    self.assertTrue(tpu_interpreter.races.races_found)
    false_claims(params)
    self.assertFalse(tpu_interpreter.races.races_found)

  def test_one_access_may_warn_of_several_races(self):
    def kernel(x_ref, o_ref, scratch, sem):
      first = pltpu.async_copy(x_ref.at[:4], scratch.at[:4], sem)
      second = pltpu.async_copy(x_ref.at[8:12], scratch.at[8:12], sem)
      pltpu.store(scratch, x_ref[...], mask=jax.lax.broadcasted_iota(int, X.shape, 0) != 6)
      first.wait()
      second.wait()
      o_ref[...] = scratch[...].at[6].set(x_ref[6])

    params = pltpu.InterpretParams(**WARN)
    scratch = [pltpu.VMEM.like(X), DMA]
    call = pl.pallas_call(kernel, like(X), scratch_shapes=scratch, interpret=params)
    assert_equal(run(call, X), X)
    self.assertTrue(tpu_interpreter.races.races_found)

  def test_sanitize_adds_to_what_the_parameters_ask(self):
    with smalti.enabled(self.chip, sanitize=True), self.reports("uninitialized"):
      new_memory(pltpu.InterpretParams(**ZERO))


class GpuTest(SanitizerTestCase):
  chip, sanitize = "h100", False

  @releases.needs("pltpu.InterpretParams(on_race)")
  def test_fill_and_races(self):
    def body(x, out, smem, barrier):
      plgpu.copy_gmem_to_smem(x.at[:8], smem.at[:8], barrier)
      out[...] = smem[...]  # read
      plgpu.barrier_wait(barrier)

    def call(**fields):
      scratch = plgpu.SMEM.like(X), plgpu.Barrier()
      return run(gpu.kernel(body, X, *scratch, interpret=InterpretGPUParams(**fields)), X)

    assert_equal(call()[8:], np.full((12, 128), np.nan))
    assert_equal(call(**ZERO)[8:], np.zeros((12, 128)))
    with self.reports("race", line(body, "read")):
      call(detect_races=True)


if __name__ == "__main__":
  absltest.main()
