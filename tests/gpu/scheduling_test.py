"""Blocks that spin on memory for each other, and clusters that take each other's work."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import smalti
from smalti.pallas.compat import interpreters
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import agrees, fetch, kernel, next_line, ramp
from smalti.tests.kernels import assert_same

plt = releases.Module("pltriton")


def flagged(body, blocks, **options):
  """Runs `body(flags, out)` under Triton. Each has a place for each block, and flags start at 0."""
  zeros = np.zeros(blocks, np.int32)
  call = pl.pallas_call(
    lambda flags, _, out: body(flags, out),
    (zeros, zeros),
    grid=blocks,
    input_output_aliases={0: 0},
    compiler_params=plt.CompilerParams(),
    **options,
  )
  return np.asarray(call(zeros)[1])


def spin_in_the_body(flags, at):
  lax.while_loop(lambda flag: flag == 0, lambda _: plt.atomic_add(flags, at, 0), 0)


def spin_in_the_test_and_count(flags, at):
  lax.while_loop(lambda _: plt.atomic_max(flags, at, 0) == 0, lambda tries: tries + 1, 0)


def count_down(spin, blocks):
  """Each block waits for the next."""

  def body(flags, out):
    me = pl.program_id(0)

    @pl.when(me < blocks - 1)
    def _():
      spin(flags, me + 1)
      out[me] = plt.load(out.at[me + 1], volatile=True) + 1

    pl.when(me == blocks - 1)(lambda: plt.store(out.at[me], jnp.int32(0)))
    plt.debug_barrier()
    plt.atomic_xchg(flags, me, 1)

  return body


@releases.needs("pltriton")
class TritonSpinTest(harness.GpuTestCase):
  @parameterized.parameters(spin_in_the_body, spin_in_the_test_and_count)
  def test_blocks_wait_for_later_ones(self, spin):
    assert_same(flagged(count_down(spin, 100), 100), ramp(100, dtype=np.int32)[::-1])

  def test_more_blocks_than_the_chip_holds_wait_for_earlier_ones(self):
    def body(flags, out):
      me = pl.program_id(0)
      pl.when(me > 0)(lambda: spin_in_the_body(flags, me - 1))
      out[me] = plt.atomic_add(flags, jnp.maximum(me - 1, 0), 0)
      plt.atomic_xchg(flags, me, out[me] + 1)

    assert_same(flagged(body, 5000), ramp(5000, dtype=np.int32))

  def test_a_barrier_of_the_whole_grid_between_blocks_of_arrays(self):
    def body(x, _, __, own, arrived, total, out):
      own[...] = x[...] * 2
      plt.atomic_add(total, (), x[0])
      plt.atomic_add(arrived, (), 1)
      lax.while_loop(lambda n: n < 8, lambda _: plt.atomic_add(arrived, (), 0), 0)
      out[...] = x[...] + plt.atomic_add(total, (), 0)

    x, zero, part = ramp(120, dtype=np.int32), jnp.int32(0), pl.BlockSpec((16,), lambda i: (i,))
    doubled, *_, got = pl.pallas_call(
      body,
      (x, zero, zero, x),
      grid=8,
      in_specs=[part, pl.BlockSpec(), pl.BlockSpec()],
      out_specs=[part, pl.BlockSpec(), pl.BlockSpec(), part],
      input_output_aliases={1: 1, 2: 2},
      compiler_params=plt.CompilerParams(),
    )(x, zero, zero)
    assert_same((doubled, got), (2 * x, x + x[::16].sum(dtype=np.int32)))


@harness.virtual_only
@releases.needs("pltriton")
class StuckTest(harness.GpuTestCase):
  @parameterized.product(spin=(spin_in_the_body, spin_in_the_test_and_count), blocks=(1, 3))
  def test_a_flag_that_nobody_sets_is_a_deadlock(self, spin, blocks):
    with self.assertRaisesRegex(Exception, r"(?s)deadlock.*spins on `flags`.*position \(0\)"):
      flagged(lambda flags, out: spin(flags, pl.program_id(0)), blocks)

  def test_waiting_for_a_block_that_the_chip_cannot_start_is_a_deadlock(self):
    with self.assertRaisesRegex(Exception, "(?s)deadlock.*holds at most 2112 of the 2113 blocks"):
      flagged(count_down(spin_in_the_body, 2113), 2113)

  def test_an_interpreter_runs_one_step_at_a_time(self):
    with self.assertRaisesRegex(Exception, "deadlock"):
      flagged(count_down(spin_in_the_body, 2), 2, interpret=True)

  def test_the_sanitizer_takes_a_flag_to_order_what_it_guards(self):
    def unguarded(flags, out):
      count_down(spin_in_the_body, 4)(flags, out)
      out[pl.program_id(0)] = 7

    with smalti.enabled(self.chip, sanitize=True):
      assert_same(flagged(count_down(spin_in_the_body, 4), 4), np.int32([3, 2, 1, 0]))
      with self.assertRaisesRegex(Exception, "race"):
        flagged(unguarded, 4)

  def test_a_spin_that_gives_up(self):
    def body(flags, out):
      unset = lambda tries: (plt.atomic_add(flags, 0, 0) == 0) & (tries < 50)  # noqa: E731
      out[pl.program_id(0)] = lax.while_loop(unset, lambda tries: tries + 1, 0)

    assert_same(flagged(body, 2), np.int32([50, 50]))


@harness.virtual_only
class MosaicSpinTest(harness.GpuTestCase):
  """A chip's compiler may take a plain load out of a loop."""

  def chain(self, poll, *scratch, last=4):
    any_gpu.require_closed_over_refs()

    def f():
      flags = jax.new_ref(jnp.zeros((5, 128), np.int32))

      def body(*scratch):
        me = lax.axis_index("x")
        wait = lambda: lax.while_loop(  # noqa: E731
          lambda n: n == 0, lambda _: poll(flags.at[(me + 1) % 5], *scratch), 0
        )
        flags[me] = jnp.full(128, 1 + lax.cond(me == last, lambda: 0, wait))

      kernel(body, (), *scratch, grid={"x": 5})()
      return jax.freeze(flags)[:, 0]

    return np.asarray(jax.jit(f)())

  def test_by_loads(self):
    assert_same(self.chain(lambda flag: flag[0]), np.int32([5, 4, 3, 2, 1]))
    with self.assertRaisesRegex(Exception, r"(?s)deadlock.*spins on.*grid position \(4\)"):
      self.chain(lambda flag: flag[0], last=5)

  def test_by_copies(self):
    def poll(flag, smem, barrier):
      fetch(flag, smem, barrier)
      return smem[0]

    got = self.chain(poll, plgpu.SMEM((128,), np.int32), plgpu.Barrier())
    assert_same(got, np.int32([5, 4, 3, 2, 1]))

  def test_by_reading_a_semaphore(self):
    def body(needed, out):
      arrived = pl.get_global(plgpu.SemaphoreType.REGULAR(()))
      pl.semaphore_signal(arrived)
      read = lambda _: pl.semaphore_read(arrived)  # noqa: E731
      out[lax.axis_index("x")] = lax.while_loop(lambda n: n < needed[0], read, 0)

    f = kernel(body, np.int32([0, 0, 0]), grid={"x": 3})
    assert_same(f(np.int32([3])), np.int32([3, 3, 3]))
    with self.assertRaisesRegex(Exception, "deadlock"):
      np.asarray(f(np.int32([4])))

  def test_warpgroups_spin_on_smem(self):
    lines = []

    def body(value, out, smem, ready):
      me = lax.axis_index("wg")
      smem[me] = 0
      any_gpu.barrier_arrive_and_wait(ready)
      pl.when(me == 1)(lambda: any_gpu.store(smem.at[1], value[0]))
      lines.append(next_line())
      out[me] = lax.while_loop(lambda n: n == 0, lambda _: smem[1], 0)

    scratch = plgpu.SMEM((2,), np.int32), plgpu.Barrier(num_arrivals=2)
    f = kernel(body, np.int32([0, 0]), *scratch, threads={"wg": 2})
    assert_same(f(np.int32([7])), np.int32([7, 7]))
    with self.assertRaisesRegex(Exception, f"(?s)deadlock.*spins on `smem`.*{lines[0]}"):
      np.asarray(f(np.int32([0])))


class StealingTest(harness.GpuTestCase):
  chip = "b200"
  whole_core = plgpu.SMEM((200 * 1024,), np.int8)

  def workers(self, total, *scratch, **options):
    """For each place in the grid, the cluster that did its work."""

    def body(out, *_):
      @plgpu.dynamic_scheduling_loop(("x",))
      def _(info):
        out[info.index] = lax.axis_index("x")

    like = ramp(total, dtype=np.int32)
    return np.asarray(kernel(body, like, *scratch, grid={"x": total}, **options)())

  def test_the_clusters_that_fit_the_chip_do_all_the_work(self):
    cores = jax.devices("gpu")[0].core_count
    workers = self.workers(3 * cores + 5, self.whole_core)
    np.testing.assert_array_equal(np.unique(workers), np.arange(cores))

  @parameterized.parameters(False, True)
  @harness.virtual_only
  def test_work_is_stolen_in_a_small_grid_too(self, sanitize):
    with smalti.enabled(self.chip, sanitize=sanitize):
      np.testing.assert_array_equal(self.workers(8), np.arange(8) % 3)

  @harness.virtual_only
  def test_nothing_is_stolen_in_jaxs_interpreter(self):
    np.testing.assert_array_equal(
      self.workers(8, interpret=interpreters.gpu_parameters()), range(8)
    )

  def test_one_cluster_takes_all_that_is_pending_while_the_others_wait(self):
    cores = jax.devices("gpu")[0].core_count

    def body(out, _):
      done = pl.get_global(plgpu.SemaphoreType.REGULAR(()))

      @pl.when(lax.axis_index("x") == 0)
      def _():
        loop = plgpu.dynamic_scheduling_loop(("x",), init_carry=jnp.int32(0))
        out[0] = loop(lambda info, carry: carry + 1)
        pl.semaphore_signal(done, cores - 1)

      pl.when(lax.axis_index("x") != 0)(lambda: pl.semaphore_wait(done))

    want = np.int32([21])
    agrees(kernel(body, want, self.whole_core, grid={"x": cores + 20}), want)

  @harness.virtual_only
  def test_a_cancelled_cluster_never_runs(self):
    any_gpu.require_closed_over_refs()

    def f():
      runs = jax.new_ref(jnp.zeros(6, np.int32))

      def body(response, barrier):
        plgpu.try_cluster_cancel(response, barrier)
        plgpu.barrier_wait(barrier)
        runs[lax.axis_index("x")] += 1

      kernel(body, (), plgpu.TryClusterCancelResult(), plgpu.Barrier(), grid={"x": 6})()
      return jax.freeze(runs)

    agrees(f, np.int32([1, 1, 0, 0, 1, 1]))

  @harness.virtual_only
  def test_all_of_a_cluster_gets_one_answer(self):
    def body(out):
      @plgpu.dynamic_scheduling_loop(("x", "y"), thread_axis="wg", cluster_axes=("c",))
      def _(info):
        out[(*info.index, lax.axis_index(("c", "wg")))] = info.local_index

    want = np.broadcast_to(ramp(3, 4, 1, dtype=np.int32) // 4, (3, 4, 4))
    f = kernel(body, want, grid={"x": 3, "y": 4}, cluster={"c": 2}, threads={"wg": 2})
    with smalti.enabled(self.chip, sanitize=True):
      agrees(f, want)


if __name__ == "__main__":
  absltest.main()
