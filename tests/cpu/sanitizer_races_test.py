"""The sanitizer on copies, cores, devices and GPU threads. Each kernel runs right, then broken."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.cpu.reports import SanitizerTestCase, line, run
from smalti.tests.gpu import kernels as gpu
from smalti.tests.kernels import assert_equal, like, ramp

pltriton = releases.Module("pltriton")

jax.config.update("jax_num_cpu_devices", 4)

X = ramp(4, 8, 128)
ANY = pl.BlockSpec(memory_space=pl.ANY)
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
TILE = pltpu.VMEM.like(X[0])


def in_hbm(kernel, *scratch, **options):
  return pl.pallas_call(
    kernel, like(X), in_specs=[ANY], out_specs=ANY, scratch_shapes=scratch, **options
  )


class _RaceTestCase(SanitizerTestCase):
  def check(self, make, want, parts, *args):
    """`make(broken)` gives a function. A part that starts with # names a line of `make`."""
    assert_equal(run(make(False), *args), want)
    with self.reports(*(line(make, p[2:]) if p[0] == "#" else p for p in parts)):
      run(make(True), *args)


class CopiesTest(_RaceTestCase):
  def test_read_before_the_wait(self):
    def make(broken):
      def kernel(x_ref, o_ref, buffer, sem):
        copy = pltpu.async_copy(x_ref.at[pl.program_id(0)], buffer, sem)  # copy
        late = broken & (pl.program_id(0) == 2)
        pl.when(~late)(copy.wait)
        o_ref[...] = buffer[3:, 5:]  # read
        pl.when(late)(copy.wait)

      specs = {"in_specs": [ANY], "out_specs": pl.BlockSpec((None, 5, 123), lambda i: (i, 0, 0))}
      return pl.pallas_call(
        kernel, like(X[:, 3:, 5:]), grid=(4,), scratch_shapes=[TILE, DMA], **specs
      )

    parts = "race at element [3, 5]", "a read of `buffer`", "# read", "# copy", "position (2)"
    self.check(make, X[:, 3:, 5:], [*parts, "`kernel`", "wait for it"], X)

  def test_source_overwritten_in_flight(self):
    def make(broken):
      def kernel(x_ref, o_ref, buffers, sems):
        def out(i):
          return pltpu.make_async_copy(buffers.at[i % 2], o_ref.at[i], sems.at[i % 2])

        for i in range(4):
          if i >= 2 and not broken:
            out(i - 2).wait()
          pltpu.sync_copy(x_ref.at[i], buffers.at[i % 2])  # refill
          out(i).start()  # copy
        for i in range(0 if broken else 2, 4):
          out(i).wait()

      return in_hbm(kernel, pltpu.VMEM.like(X[:2]), DMA((2,)))

    self.check(make, X, ["a copy to `buffers`", "a copy from `buffers`", "# refill", "# copy"], X)

  def test_interleaved_columns(self):
    def make(broken):
      def kernel(x_ref, o_ref, sem):
        halves = pl.ds(0, 64 + broken), pl.ds(64, 64)
        copies = [pltpu.async_copy(x_ref.at[..., h], o_ref.at[..., h], sem) for h in halves]
        for copy in copies:
          copy.wait()

      return in_hbm(kernel, DMA)

    self.check(make, X, ["race at element [0, 0, 64]"], X)

  def test_wait_covers_copies_in_the_order_issued(self):
    def make(broken):
      def kernel(x_ref, o_ref, buffers, sem):
        copies = [pltpu.async_copy(x_ref.at[i], buffers.at[i], sem) for i in range(4)]
        for i, copy in enumerate(copies):
          copy.wait()
          pltpu.sync_copy(buffers.at[(i + broken) % 4], o_ref.at[i])

      return in_hbm(kernel, pltpu.VMEM.like(X), DMA)

    self.check(make, X, ["race at element [1, 0, 0]"], X)

  def test_copy_never_waited_for(self):
    def make(broken):
      def kernel(x_ref, o_ref, sems):
        copy = pltpu.async_copy(x_ref, o_ref, sems.at[1])  # copy
        if not broken:
          copy.wait()

      return in_hbm(kernel, DMA((2,)))

    self.check(
      make, X, ["semaphore is left nonzero", f"holds {X.nbytes}", "`sems`[1]", "# copy"], X
    )

  def test_signal_never_consumed(self):
    def make(broken):
      def kernel(x_ref, o_ref, sem):
        pltpu.sync_copy(x_ref, o_ref)
        pl.semaphore_signal(sem, 3)  # signal
        pl.semaphore_wait(sem, 3 - broken)

      return in_hbm(kernel, REGULAR, grid=(2,))

    self.check(make, X, ["semaphore", "holds 2", "`sem`", "# signal", "grid position (1)"], X)


class LifetimesTest(_RaceTestCase):
  """A copy that is still in flight when its block moves on, or its scope ends."""

  EACH = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))

  def test_input_block_is_refetched(self):
    def make(broken):
      def kernel(x_ref, o_ref, sem):
        i = pl.program_id(0)
        copy = pltpu.async_copy(x_ref, o_ref.at[i], sem)  # copy
        pl.loop(0, 2 * (i % 2))(lambda _: copy.wait())

      # Unless it is broken, the block stays for the two steps that share their waits.
      spec = pl.BlockSpec((None, 8, 128), lambda i: (i if broken else i // 2, 0, 0))
      specs = {"in_specs": [spec], "out_specs": ANY, "scratch_shapes": [DMA]}
      return pl.pallas_call(kernel, like(X), grid=(4,), **specs)

    parts = "race at", "the pipeline's fetch into `x_ref`", "position (1)", "# copy", "wait for it"
    self.check(make, X[[0, 0, 1, 1]], parts, X)

  def test_output_block_is_written_back(self):
    def make(broken):
      def kernel(x_ref, o_ref, sem):
        i = pl.program_id(0)
        copy = pltpu.make_async_copy(x_ref.at[i], o_ref, sem)
        late = broken & (i == 2)
        pl.when(broken & (i == 3))(copy.wait)
        copy.start()  # copy
        pl.when(~late)(copy.wait)

      specs = {"in_specs": [ANY], "out_specs": self.EACH, "scratch_shapes": [DMA]}
      return pl.pallas_call(kernel, like(X), grid=(4,), **specs)

    self.check(make, X, ["previous step's write-back of `o_ref`", "# copy", "position (2)"], X)

  def test_last_write_back(self):
    def make(broken):
      def kernel(x_ref, o_ref, sem):
        copy = pltpu.async_copy(x_ref, o_ref, sem)  # copy
        if not broken:
          copy.wait()

      return pl.pallas_call(kernel, like(X), in_specs=[ANY], scratch_shapes=[DMA])

    self.check(make, X, ["race at", "final write-back of `o_ref`", "# copy"], X)

  def test_output_block_is_refilled_while_a_copy_reads_it(self):
    def make(broken):
      def kernel(x_ref, o_ref, twin, sem):
        i = pl.program_id(0)
        copy = pltpu.make_async_copy(o_ref, twin.at[i], sem)
        pl.when((i > 0) & (not broken))(copy.wait)
        o_ref[...] = x_ref[...]  # write
        pl.when((i > 0) & broken)(copy.wait)
        copy.start()  # copy
        pl.when(i == 3)(copy.wait)

      specs = {"in_specs": [self.EACH], "out_specs": [self.EACH, ANY], "scratch_shapes": [DMA]}
      return lambda x: pl.pallas_call(kernel, like([X, X]), grid=(4,), **specs)(x)[1]

    self.check(make, X, ["race at", "# write", "# copy"], X)

  def test_fetch_from_an_array_that_a_copy_is_writing(self):
    def make(broken):
      def kernel(x_ref, o_ref, outbox, sem):
        i = pl.program_id(0)
        copy = pltpu.make_async_copy(outbox, o_ref.at[(i + broken) % 4], sem)
        pl.when(i > 0)(copy.wait)
        outbox[...] = x_ref[...] + 1
        copy.start()  # copy
        pl.when(i == 3)(copy.wait)

      specs = {"in_specs": [self.EACH], "out_specs": ANY, "scratch_shapes": [TILE, DMA]}
      return pl.pallas_call(kernel, like(X), grid=(4,), input_output_aliases={0: 0}, **specs)

    self.check(make, X + 1, ["race at element [1, 0, 0]", "the pipeline's fetch from", "# copy"], X)

  def test_scope_ends(self):
    def make(broken):
      def kernel(x_ref, o_ref, sem):
        def scoped(outbox):
          pltpu.sync_copy(x_ref, outbox)
          copy = pltpu.async_copy(outbox, o_ref, sem)  # copy
          if not broken:
            copy.wait()

        pl.run_scoped(scoped, pltpu.VMEM.like(X))  # scope
        if broken:
          pltpu.make_async_copy(x_ref, o_ref, sem).wait()

      return in_hbm(kernel, DMA)

    self.check(make, X, ["the end of a `run_scoped`, which frees `outbox`", "# scope", "# copy"], X)


class PeersTest(_RaceTestCase):
  @parameterized.parameters(0, 1)
  def test_cores(self, producer):
    def make(broken):
      def kernel(x_ref, o_ref, buffer, barrier):
        core = lax.axis_index("core")
        pltpu.sync_copy(x_ref.at[core], o_ref.at[core])  # write
        if not broken:
          pltpu.core_barrier(barrier, core_axis_name="core")

        @pl.when(core != producer)
        def _():
          pltpu.sync_copy(o_ref.at[producer], buffer)  # read

      mesh = releases.tensor_core_mesh("core", num_cores=2)
      return pl.kernel(kernel, out_type=like(X[:2]), mesh=mesh, scratch_types=[TILE, REGULAR])

    self.check(make, X[:2], [f"[{producer}, 0, 0]", "core 0", "core 1", "# write", "# read"], X)

  def on_ring(self, kernel, *scratch):
    one = pl.pallas_call(
      kernel,
      like(X[:1]),
      scratch_shapes=scratch,
      compiler_params=pltpu.CompilerParams(collective_id=0),
    )
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("x",))
    return jax.shard_map(one, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)

  def test_sender_runs_ahead_of_its_receiver(self):
    def make(broken):
      def kernel(x_ref, o_ref, inbox, sems, free):
        left, right = ({"x": (lax.axis_index("x") + step) % 4} for step in (3, 1))
        o_ref[...] = jnp.zeros_like(o_ref)
        for _ in range(2):
          if not broken:
            pl.semaphore_signal(free, device_id=left)
            pl.semaphore_wait(free)
          pltpu.async_remote_copy(x_ref, inbox, sems.at[0], sems.at[1], right).wait()  # copy
          o_ref[...] += inbox[...]

      return self.on_ring(kernel, pltpu.VMEM.like(X[:1]), DMA((2,)), REGULAR)

    self.check(make, 2 * np.roll(X, 1, 0), ["race", "`inbox`", "# copy", "on device"], X)

  def test_sent_is_not_received(self):
    def make(broken):
      def kernel(x_ref, o_ref, sems):
        right = {"x": (lax.axis_index("x") + 1) % 4}
        copy = pltpu.async_remote_copy(x_ref, o_ref, sems.at[0], sems.at[1], right)  # copy
        copy.wait_send()
        if not broken:
          copy.wait_recv()
        o_ref[...] *= 2  # use
        if broken:
          copy.wait_recv()

      return self.on_ring(kernel, DMA((2,)))

    self.check(make, 2 * np.roll(X, 1, 0), ["race", "`o_ref`", "# copy", "# use"], X)

  def test_garbage_from_another_device(self):
    def make(broken):
      def kernel(x_ref, o_ref, outbox, sems):
        me = lax.axis_index("x")
        pl.when(me != (2 if broken else 4))(lambda: outbox.__setitem__(..., x_ref[...]))
        pltpu.async_remote_copy(outbox, o_ref, sems.at[0], sems.at[1], {"x": (me + 1) % 4}).wait()

      return self.on_ring(kernel, pltpu.VMEM.like(X[:1]), DMA((2,)))

    self.check(make, np.roll(X, 1, 0), ["uninitialized value of `outbox`", "on device 2"], X)


class HopperTest(_RaceTestCase):
  chip = "h100"

  def test_copy_to_smem(self):
    def make(broken):
      def body(x, out, smem, barrier):
        plgpu.copy_gmem_to_smem(x, smem, barrier)  # copy
        if not broken:
          plgpu.barrier_wait(barrier)
        out[...] = smem[...]  # read

      return gpu.kernel(body, X, plgpu.SMEM.like(X), plgpu.Barrier())

    self.check(make, X, ["race", "`smem`", "# copy", "# read"], X)

  def test_copies_to_gmem_left_in_flight(self):
    def make(broken):
      def body(x, out, smem):
        @pl.loop(0, 4)
        def _(i):
          plgpu.wait_smem_to_gmem(1 + broken, wait_read_only=True)
          smem[i % 2] = x[i]  # write
          plgpu.commit_smem()
          plgpu.copy_smem_to_gmem(smem.at[i % 2], out.at[i])  # copy

        plgpu.wait_smem_to_gmem(0)

      return gpu.kernel(body, X, plgpu.SMEM.like(X[:2]))

    self.check(make, X, ["race at element [0, 0, 0]", "# copy", "# write"], X)

  @parameterized.parameters(4, 200)
  def test_block_ends_before_its_store_has_read_smem(self, blocks):
    x = ramp(blocks, 128)

    def make(broken):
      def body(x, out, smem):
        smem[...] = x[lax.axis_index("x")]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out.at[lax.axis_index("x")])  # copy
        plgpu.wait_smem_to_gmem(int(broken), wait_read_only=True)

      return gpu.kernel(body, x, plgpu.SMEM.like(x[0]), grid={"x": blocks})

    self.check(make, x, ["the end of a block, which frees `smem`", "# copy", "wait for it"], x)

  def test_no_block_follows_that_of_a_persistent_kernel(self):
    x = ramp(jax.devices()[0].core_count, 128)

    def body(x, out, smem):
      smem[...] = x[lax.axis_index("x")]
      plgpu.commit_smem()
      plgpu.copy_smem_to_gmem(smem, out.at[lax.axis_index("x")])

    assert_equal(run(gpu.kernel(body, x, plgpu.SMEM.like(x[0]), grid={"x": len(x)}), x), x)

  def test_scope_ends_before_its_store_has_read_smem(self):
    def make(broken):
      def body(x, out):
        def scoped(smem):
          smem[...] = x[...]
          plgpu.commit_smem()
          plgpu.copy_smem_to_gmem(smem, out)  # copy
          plgpu.wait_smem_to_gmem(int(broken), wait_read_only=True)

        pl.run_scoped(scoped, plgpu.SMEM.like(X))  # scope
        plgpu.wait_smem_to_gmem(0)

      return gpu.kernel(body, X)

    self.check(make, X, ["the end of a `run_scoped`", "# scope", "# copy"], X)

  def test_two_copies_complete_a_barrier_twice(self):
    def make(broken):
      def body(x, out, smem, barrier):
        plgpu.copy_gmem_to_smem(x.at[:2], smem.at[:2], barrier)  # first
        plgpu.copy_gmem_to_smem(x.at[2:], smem.at[2:], barrier)  # second
        plgpu.barrier_wait(barrier)
        out[...] = smem[...]

      return gpu.kernel(body, X, plgpu.SMEM.like(X), plgpu.Barrier(num_arrivals=2 - broken))

    self.check(make, X, ["barrier completes twice", "`barrier`", "# first", "# second"], X)

  @parameterized.parameters(0, 1)
  def test_producer_may_run_a_phase_ahead(self, producer):
    def make(broken):
      def body(x, out, full, taken):
        @pl.when(lax.axis_index("wg") == producer)
        def _():
          plgpu.barrier_arrive(full)  # first
          plgpu.barrier_wait(taken)
          plgpu.barrier_arrive(full)  # second

        @pl.when(lax.axis_index("wg") != producer)
        def _():
          if broken:  # Nothing then holds the producer back, even if this wait happens in time.
            plgpu.barrier_arrive(taken)
          plgpu.barrier_wait(full)
          if not broken:
            plgpu.barrier_arrive(taken)
          plgpu.barrier_wait(full)
          out[...] = x[...]

      return gpu.kernel(body, X, plgpu.Barrier(), plgpu.Barrier(), threads={"wg": 2})

    self.check(make, X, ["barrier completes twice", "`full`", "# first", "# second"], X)

  def test_warpgroups(self):
    x = ramp(3, 2, 128)

    def make(broken):
      def body(x, out, smem, barrier):
        block, me = lax.axis_index("x"), lax.axis_index("wg")
        smem[me] = x[block, me]  # write
        if not broken:
          any_gpu.barrier_arrive_and_wait(barrier)
        out[block, me] = smem[1 - me]  # read

      scratch = plgpu.SMEM.like(x[0]), plgpu.Barrier(num_arrivals=2)
      return gpu.kernel(body, x, *scratch, grid={"x": 3}, threads={"wg": 2})

    self.check(make, x[:, ::-1], ["warpgroup 0", "warpgroup 1", "# write", "# read"], x)

  def test_blocks(self):
    def make(broken):
      def body(x, out):
        i = lax.axis_index("x")
        out[jnp.minimum(i, 3 - broken)] = x[i]  # write

      return gpu.kernel(body, X, grid={"x": 4})

    self.check(make, X, ["race at element [2, 0, 0]", "position (2)", "position (3)", "# write"], X)

  def test_operand_refilled_under_wgmma(self):
    a = gpu.small(0, 64, 64)

    def make(broken):
      def body(a, out, smem, acc, barrier):
        gpu.fetch(a, smem, barrier)
        plgpu.wgmma(acc, smem, smem)  # wgmma
        plgpu.wgmma_wait(int(broken))
        gpu.fetch(a, smem, barrier)
        any_gpu.store(out, acc[...], optimized=False)

      scratch = gpu.swizzled(64, 64), plgpu.ACC((64, 64), np.float32), plgpu.Barrier()
      return gpu.kernel(body, gpu.product(a, a), *scratch)

    self.check(make, gpu.product(a, a), ["a tensor core's read of `smem`", "# wgmma"], a)

  def test_only_a_wgmma_into_the_same_accumulator_ends_the_last(self):
    a = gpu.small(0, 64, 64)

    def make(broken):
      def body(a, out, first, second, acc, other, barrier):
        gpu.fetch(a, first, barrier)
        gpu.fetch(a, second, barrier)
        plgpu.wgmma(acc, first, first)  # earlier
        plgpu.wgmma(other, second, second)
        if not broken:
          plgpu.wgmma(acc, second, second)
        gpu.fetch(a, first, barrier)
        any_gpu.store(out, acc[...] + other[...], optimized=False)

      scratch = *[gpu.swizzled(64, 64)] * 2, *[plgpu.ACC((64, 64), np.float32)] * 2
      return gpu.kernel(body, gpu.product(a, a), *scratch, plgpu.Barrier())

    self.check(make, 3 * gpu.product(a, a), ["a tensor core's read of `first`", "# earlier"], a)

  def test_members_of_a_union_share_their_bytes(self):
    x = ramp(2, 128)

    def make(broken):
      def body(x, out, union):
        wide, narrow = union
        narrow[: 4 - broken] = jnp.ones((4 - broken, 128), np.float16)
        out[...] = jnp.where(wide[...] != 0, x[...], 0)

      members = plgpu.SMEM.like(x), plgpu.SMEM((4, 128), np.float16)
      return gpu.kernel(body, x, plgpu.RefUnion(*members))

    self.check(make, x, ["uninitialized", "[1, 64] and 63 more"], x)

  def test_triton_programs_with_masks(self):
    x = ramp(100)

    def make(broken):
      def kernel(x_ref, o_ref):
        start = 25 * pl.program_id(0)
        mine, window = jnp.arange(32) < 25 + broken * (start == 25), pl.ds(start, 32)
        value = pltriton.load(x_ref.at[window], mask=mine)
        pltriton.store(o_ref.at[window], value, mask=mine)  # write

      return pl.pallas_call(kernel, like(x), grid=(4,))

    self.check(make, x, ["race at element [50]", "# write"], x)

  def test_masked_load_leaves_its_neighbours_elements_alone(self):
    x = ramp(100)

    def make(broken):
      def kernel(_, o_ref):
        window, lanes = pl.ds(25 * pl.program_id(0), 32), jnp.arange(32)
        old = pltriton.load(o_ref.at[window], mask=lanes < 25 + broken, other=0)  # read
        pltriton.store(o_ref.at[window], old + 1, mask=lanes < 25)

      return pl.pallas_call(kernel, like(x), grid=(4,), input_output_aliases={0: 0})

    self.check(make, x + 1, ["race at element [25]", "# read"], x)

  def test_triton_atomics(self):
    def make(broken):
      def kernel(x_ref, _, o_ref):
        if broken:
          o_ref[...] += x_ref[pl.program_id(0)]
        else:
          pltriton.atomic_add(o_ref, ..., x_ref[pl.program_id(0)])

      return pl.pallas_call(kernel, like(X[0]), grid=(4,), input_output_aliases={1: 0})

    self.check(make, X.sum(0), ["race", "atomics"], X, 0 * X[0])


class AtomicsTest(SanitizerTestCase):
  @parameterized.parameters("h100", None)
  def test_into_an_output_that_nothing_has_written(self, chip):
    def kernel(x_ref, o_ref):
      pltriton.atomic_add(o_ref, ..., x_ref[pl.program_id(0)])  # update

    halves = pl.BlockSpec((8, 128), lambda i: (i % 2, 0))
    call = pl.pallas_call(kernel, like(ramp(16, 128)), grid=(4,), out_specs=halves)
    with smalti.enabled(chip, sanitize=True):
      with self.reports("uninitialized value of `o_ref`", line(kernel, "update")):
        run(call, X)


class BlackwellTest(_RaceTestCase):
  chip = "b200"

  def test_accumulator_read_before_the_wait(self):
    a, b = gpu.small(0, 128, 64), gpu.small(1, 64, 64)

    def make(broken):
      def body(a, b, out, a_smem, b_smem, acc, arrived, done):
        gpu.fetch(a, a_smem, arrived)
        gpu.fetch(b, b_smem, arrived)
        for accumulate in False, True:
          plgpu.tcgen05_mma(acc, a_smem, b_smem, accumulate=accumulate)  # mma
        plgpu.tcgen05_commit_arrive(done)
        if not broken:
          plgpu.barrier_wait(done)
        any_gpu.store(out, plgpu.async_load_tmem(acc), optimized=False)  # read

      want = gpu.product(a, b)
      memory = gpu.swizzled(128, 64), gpu.swizzled(64, 64), plgpu.TMEM.like(want)
      return gpu.kernel(
        body, want, *memory, plgpu.Barrier(), plgpu.Barrier(orders_tensor_core=True)
      )

    parts = "a tensor core's write to `acc`", "# mma", "# read"
    self.check(make, 2 * gpu.product(a, b), parts, a, b)


class OutputsAsScratchTest(SanitizerTestCase):
  chip = "tpu-v5e"

  def call(self, x, carries=False):
    def kernel(x_ref, scratch_ref, o_ref):
      pl.when((pl.program_id(0) == 0) | (not carries))(lambda: scratch_ref.set(x_ref[...]))
      o_ref[...] = scratch_ref[...]

    rows = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
    return pl.pallas_call(
      kernel,
      (like(x[0]), like(x)),
      grid=(4,),
      in_specs=[rows],
      out_specs=[pl.BlockSpec(), rows],
      compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )(x)

  def test_steps_may_share_an_output_that_is_dropped(self):
    assert_equal(run(lambda x: self.call(x)[1], X), X)

  def test_not_one_that_any_call_keeps(self):
    for program in self.call, lambda x: [self.call(x)[i] for i in (1, 0)]:
      with self.reports("race at element", "scratch_ref"):
        run(program, X)

  def test_it_may_carry_no_value_between_them(self):
    with self.reports("carries a value"):
      run(lambda x: self.call(x, carries=True)[1], X)


if __name__ == "__main__":
  absltest.main()
