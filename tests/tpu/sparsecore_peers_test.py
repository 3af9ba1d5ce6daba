"""Subcores that work together, and kernels with a body for each of several kinds of core."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.tpu.subcores import (
  BY_HAND,
  DMA,
  REGULAR,
  SparseCoreTestCase,
  scalars,
  shaped,
  vectors,
  vmem,
)

jax.config.update("jax_num_cpu_devices", 2)

X = np.arange(2 * 4 * 16, dtype=np.int32).reshape(2, 4, 16)  # A vector for each subcore.
VECTOR = vmem(X[0, 0])


def _position():
  return lax.axis_index("core"), lax.axis_index("subcore")


def _on_subcores(*scratch):
  mesh = vectors(2, 4)
  return lambda f: pl.kernel(
    f, shaped(X), mesh=mesh, scratch_types=scratch, compiler_params=BY_HAND
  )


def _rotation(barrier, scoped=False):
  """Three times, each subcore passes its vector on through shared VMEM."""
  shared_type = pltpu.VMEM_SHARED((4, 16), jnp.int32)

  def kernel(x_ref, o_ref, own, shared):
    core, subcore = _position()
    pltpu.sync_copy(x_ref.at[core, subcore], own)

    @pl.loop(0, 3)
    def _(_):
      pltpu.sync_copy(own, shared.at[(subcore + 1) % 4])
      plsc.subcore_barrier()
      pltpu.sync_copy(shared.at[subcore], own)
      barrier()

    pltpu.sync_copy(own, o_ref.at[core, subcore])

  if scoped:
    return _on_subcores(VECTOR)(
      lambda *refs: pl.run_scoped(lambda s: kernel(*refs, s), shared_type)
    )
  return _on_subcores(VECTOR, shared_type)(kernel)


class SubcoresTest(SparseCoreTestCase):
  @parameterized.parameters(False, True)
  def test_shared_vmem_and_barriers(self, scoped):
    self.assert_gives(np.roll(X, 3, 1), _rotation(plsc.subcore_barrier, scoped), X)

  @harness.virtual_only
  def test_missing_barrier(self):
    race = "race.*`shared` by subcore . of core 0.*`shared` by subcore . of core 0"
    self.assert_fails(race, _rotation(lambda: None), X, sanitize=True)

  @harness.virtual_only
  def test_barrier_that_one_skips(self):
    call = _rotation(lambda: pl.when(lax.axis_index("subcore") > 0)(plsc.subcore_barrier))
    self.assert_fails(r"(?s)deadlock.*subcore_barrier.*grid position \(0, 1\)", call, X)

  def test_fetch_and_add(self):
    @_on_subcores(VECTOR, pltpu.SMEM((2,), jnp.int32))
    def call(o_ref, own, counts):
      core, subcore = _position()
      counts[1] = 100 * core
      plsc.subcore_barrier()
      for target in range(3):
        plsc.fetch_and_add(counts.at[1], subcore + target, subcore_id=target)
      plsc.subcore_barrier()
      own[...] = jnp.full(16, plsc.fetch_and_add(counts.at[1], 0, subcore_id=3 - subcore))
      pltpu.sync_copy(own, o_ref.at[core, subcore])

    want = np.array([[0], [100]]) + [0, 14, 10, 6]
    self.assert_gives(np.broadcast_to(want[..., None], X.shape), call)

  def taking_turns(self, first):
    @_on_subcores(VECTOR, pltpu.SMEM((1,), jnp.int32))
    def call(x_ref, o_ref, own, turn):
      core, subcore = _position()
      turn[0] = first
      plsc.subcore_barrier()
      lax.while_loop(
        lambda now: now != subcore, lambda _: plsc.fetch_and_add(turn.at[0], 0, subcore_id=0), -1
      )
      pltpu.sync_copy(x_ref.at[core, subcore], own)
      pltpu.sync_copy(own, o_ref.at[core, subcore])
      plsc.fetch_and_add(turn.at[0], -1, subcore_id=0)

    return call

  def test_spinning_on_a_counter(self):
    self.assert_gives(X, self.taking_turns(3), X)

  @harness.virtual_only
  def test_spinning_for_a_turn_that_never_comes(self):
    self.assert_fails("(?s)deadlock.*spins on `turn`", self.taking_turns(2), X)

  def test_signals_across_cores(self):
    @_on_subcores(VECTOR, REGULAR)
    def call(x_ref, o_ref, own, ready):
      core, subcore = _position()
      there = {"core": 1 - core, "subcore": (subcore + 1) % 4}
      pltpu.sync_copy(x_ref.at[core, subcore], own)
      pltpu.sync_copy(own, o_ref.at[there["core"], there["subcore"]])
      pl.semaphore_signal(ready, device_id=there)
      pl.semaphore_wait(ready)
      pltpu.sync_copy(o_ref.at[core, subcore], own)
      own[...] += 1
      pltpu.sync_copy(own, o_ref.at[core, subcore])

    self.assert_gives(np.roll(X, (1, 1), (0, 1)) + 1, call, X)

  @releases.needs("plsc.slice_subcore_vmem_from_shared")
  def test_own_stripe_of_shared_vmem(self):
    x = np.arange(8 * 256, dtype=np.int32).reshape(8, 256)

    def kernel(x_ref, o_ref, shared):
      subcore = lax.axis_index("subcore")
      pl.when(subcore == 0)(lambda: pltpu.sync_copy(x_ref, shared))
      plsc.subcore_barrier()
      plsc.slice_subcore_vmem_from_shared(shared)[2] *= subcore
      plsc.subcore_barrier()
      pl.when(subcore == 0)(lambda: pltpu.sync_copy(shared, o_ref))

    want = x.copy()
    want[2, :64] *= np.arange(64) // 16
    scratch = [pltpu.VMEM_SHARED(x.shape, x.dtype)]
    self.assert_gives(
      want, pl.kernel(kernel, shaped(x), mesh=vectors(1, 4), scratch_types=scratch), x
    )

  def test_scalar_subcores_of_two_devices(self):
    def kernel(x_ref, o_ref, sent, received):
      core, other = lax.axis_index("core"), {"device": 1 - lax.axis_index("device")}
      pltpu.async_remote_copy(x_ref.at[0, core], o_ref.at[0, core], sent, received, other).wait()

    spec, x = jax.P("device"), np.stack([X, -X])
    call = pl.kernel(kernel, shaped(x[:1]), mesh=scalars(2), scratch_types=[DMA, DMA])
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("device",))
    swap = jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    self.assert_gives(x[::-1], swap, x)


class BodiesTest(SparseCoreTestCase):
  def producer_and_consumers(self, waits):
    scalar_mesh, vector_mesh = scalars(2), vectors(2, 4)

    def scalar(x_ref, o_ref, shared, own, ready, done):
      core = lax.axis_index("core")
      pltpu.sync_copy(x_ref.at[core], shared)
      for subcore in range(4):
        pl.semaphore_signal(ready, device_id={"subcore": subcore})
      pl.semaphore_wait(done, waits)
      pltpu.sync_copy(shared, o_ref.at[core])

    def vector(x_ref, o_ref, shared, own, ready, done):
      subcore = lax.axis_index("subcore")
      pl.semaphore_wait(ready)
      pltpu.sync_copy(shared.at[subcore], own)
      own[...] *= subcore
      pltpu.sync_copy(own, shared.at[subcore])
      pl.semaphore_signal(done)

    scratch = [
      pltpu.VMEM_SHARED((4, 16), jnp.int32),
      (pltpu.VMEM @ vector_mesh)((16,), jnp.int32),
      REGULAR(()) @ vector_mesh,
      REGULAR(()) @ scalar_mesh,
    ]
    meshes = [vector_mesh, scalar_mesh]
    return pl.kernel([vector, scalar], shaped(X), mesh=meshes, scratch_types=scratch)

  @releases.skip_if_jax_raises("subcore_id linearization requested")
  def test_scalar_and_vector_subcores(self):
    self.assert_gives(X * np.arange(4)[:, None], self.producer_and_consumers(4), X)

  @harness.virtual_only
  def test_wrong_count(self):
    self.assert_fails("race.*`shared`", self.producer_and_consumers(3), X, sanitize=True)
    self.assert_fails("(?s)deadlock.*scalar subcore.*`done", self.producer_and_consumers(5), X)

  @absltest.skipIf(jax.__version_info__ < (0, 12, 2), "JAX cannot lower such a kernel for a chip")
  def test_tensor_core_and_sparse_cores(self):
    x = np.arange(2 * 8 * 128, dtype=np.int32).reshape(2, 8, 128)
    tensor_mesh, scalar_mesh = releases.tensor_core_mesh("tensor", num_cores=1), scalars(2)

    def tensor(x_ref, o_ref, doubled, ready, done):
      def double(own):
        pltpu.sync_copy(x_ref, own)
        own[...] *= 2
        pltpu.sync_copy(own, doubled)

      pl.run_scoped(double, vmem(x))
      for core in range(2):
        pl.semaphore_signal(ready, device_id={"core": core})
      pl.semaphore_wait(done, 2)

    def scalar(x_ref, o_ref, doubled, ready, done):
      core = lax.axis_index("core")
      pl.semaphore_wait(ready)
      pltpu.sync_copy(doubled.at[1 - core], o_ref.at[core])
      pl.semaphore_signal(done, device_id={"tensor": 0})

    def call(x):
      x, like = pltpu.with_memory_space_constraint(x, pltpu.HBM), pltpu.HBM(x.shape, x.dtype)
      results = like, like, REGULAR(()) @ scalar_mesh, REGULAR(()) @ tensor_mesh
      return pl.kernel([scalar, tensor], results, mesh=[scalar_mesh, tensor_mesh])(x)[0]

    self.assert_gives(2 * x[::-1], call, x)


if __name__ == "__main__":
  absltest.main()
