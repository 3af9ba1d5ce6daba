"""Pallas kernels are split by their index maps, or replicated with the reason."""

import contextlib
import functools
import io
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, matmul, paged_attention

import smalti
from smalti import partitioning
from smalti.pallas.compat import releases_test_util as releases
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.partition_test_util import assert_same, ramp

check = functools.partial(devices.check, analyze_kernel=partitioning.analyze_kernel)

X, HEADS = P("x"), P(None, "x")
ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))


def normal(seed, *shape):
  return np.random.default_rng(seed).standard_normal(shape, np.float32)


def by_rows(kernel, x, *others, specs=(), **options):
  shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
  grid = (pl.cdiv(len(x), 8),)
  call = pl.pallas_call(
    kernel, shape, grid=grid, in_specs=[ROWS, *specs], out_specs=ROWS, **options
  )
  return call(x, *others)


def add_block_number(x, **options):
  def kernel(x_ref, o_ref):
    o_ref[...] = x_ref[...] + pl.program_id(0) * 100 + pl.num_programs(0)

  return by_rows(kernel, x, **options)


def numbered(x):
  return x + (np.arange(x.shape[-2]) // 8 * 100 + pl.cdiv(x.shape[-2], 8))[:, None].astype(x.dtype)


def flash(q, k, v):
  names = "q k_major k q_major_dkv k_major_dkv k_dkv q_dkv k_major_dq k_dq q_dq".split()
  blocks = flash_attention.BlockSizes(block_b=1, **{f"block_{name}": 128 for name in names})
  return flash_attention.flash_attention(q, k, v, causal=True, block_sizes=blocks)


def attention(q, k, v):
  logits = jnp.einsum("bhqd,bhkd->bhqk", q, k)
  return jax.nn.softmax(jnp.where(jnp.tri(q.shape[2], dtype=bool), logits, -jnp.inf)) @ v


def with_gradients(f):
  return jax.value_and_grad(lambda *qkv: jnp.mean(jnp.sin(f(*qkv))) * 1000, (0, 1, 2))


def qkv(heads):
  q, k, v = (normal(seed, 1, heads, 256, 128) for seed in range(3))
  return q / 11, k, v


class KernelTestCase(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled("tpu-v5e"))


class SplitTest(KernelTestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("error", ".* is replicated")

  @parameterized.parameters((64, 4), (83, 3), (9, 5))
  def test_program_id_and_num_programs_stay_global(self, rows, count):
    x = ramp(rows, 128)
    assert_same(check(add_block_number, (count,), [x], X, X)(x), numbered(x))

  def test_program_id_inside_loops_branches_and_scopes(self):
    def kernel(x_ref, o_ref):
      def scoped(ref):
        ref[...] = lax.fori_loop(0, 3, lambda _, x: x + pl.program_id(0), x_ref[...])
        o_ref[...] = lax.cond(ref[0, 0] > 0, lambda: ref[...] * pl.program_id(0), lambda: ref[...])

      pl.run_scoped(scoped, pltpu.VMEM((8, 128), np.float32))

    x, block = ramp(40, 128), np.arange(40, dtype=np.float32)[:, None] // 8
    f = check(functools.partial(by_rows, kernel), (3,), [x], X)
    assert_same(f(x), (x + 3 * block) * block)

  def test_other_index_maps_see_the_global_step(self):
    def kernel(order_ref, x_ref, table_ref, o_ref):
      o_ref[...] = x_ref[...] + table_ref[...]

    def fn(order, x, table):
      chosen = pl.BlockSpec((8, 128), lambda i, order_ref: (order_ref[i], 0))
      grid = pltpu.PrefetchScalarGridSpec(1, (5,), [ROWS, chosen], ROWS)
      return pl.pallas_call(kernel, x, grid_spec=grid, input_output_aliases={1: 0})(order, x, table)

    args = np.array([2, 0, 1, 2, 1], np.int32), ramp(40, 128), normal(0, 24, 128)
    want = args[1] + args[2].reshape(3, 8, 128)[args[0]].reshape(40, 128)
    assert_same(check(fn, (3,), args, (P(), X, P()))(*args), want)

  def test_scratch_filled_by_a_loop(self):
    def kernel(x_ref, o_ref, scratch):
      @pl.loop(0, 8)
      def _(i):
        scratch[pl.ds(i, 1), :] = x_ref[pl.ds(i, 1), :]

      o_ref[...] = scratch[...] * 2

    fn = functools.partial(by_rows, kernel, scratch_shapes=[pltpu.VMEM((8, 128), np.float32)])
    check(fn, (4,), [ramp(64, 128)], X)

  def test_each_step_prints_once(self):
    def kernel(x_ref, o_ref):
      pl.debug_print("step {}", pl.program_id(0))
      o_ref[...] = x_ref[...]

    f = smalti.partition(functools.partial(by_rows, kernel), mesh=devices.mesh(2, 3), in_specs=X)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
      assert_same(f(ramp(24, 128)), ramp(24, 128))
      jax.effects_barrier()
    self.assertCountEqual(printed.getvalue().splitlines(), ["step 0", "step 1", "step 2"])

  def test_padded_steps_are_skipped(self):
    def kernel(x_ref, table_ref, o_ref):
      pl.debug_check(pl.program_id(0) < 4, "a padded step ran")
      o_ref[...] = x_ref[...] + table_ref[pl.program_id(0)]

    def fn(x, table):
      return by_rows(kernel, x, table, specs=[pl.BlockSpec(memory_space=pltpu.SMEM)])

    with pl.enable_debug_checks():
      check(fn, (3,), (ramp(32, 128), ramp(4)), (X, P()))

  @parameterized.parameters(P("x"), P("x", "y"), P(None, ("y", "x")))
  def test_vmapped_kernel(self, *spec):
    semantics = pltpu.CompilerParams(dimension_semantics=["arbitrary"])
    fn, x = (
      jax.vmap(functools.partial(add_block_number, compiler_params=semantics)),
      ramp(4, 24, 128),
    )
    assert_same(check(fn, (3, 2), [x], P(*spec))(x), numbered(x))

  def test_matmul_over_two_axes(self):
    fn = functools.partial(matmul.matmul, block_shape=(128, 128), block_k=128)
    a, b = ramp(512, 256), ramp(256, 384)
    assert_same(check(fn, (3, 2), (a, b), (X, P(None, "y")))(a, b), a @ b)

  def test_flash_attention_with_five_heads_over_three_devices(self):
    f = check(flash, (3,), qkv(5), HEADS, HEADS)
    assert_same(f(*qkv(5)), attention(*qkv(5)), 1e-4)
    self.assertEmpty(f.plan(*qkv(5)).collectives)

  def test_flash_attention_gradient(self):
    f = check(with_gradients(flash), (3,), qkv(5), HEADS, tolerance=1e-4)
    assert_same(f(*qkv(5)), with_gradients(attention)(*qkv(5)), 1e-4)
    self.assertEqual([(c.kind, c.bytes) for c in f.plan(*qkv(5)).collectives], [("all-reduce", 4)])

  def test_gradient_taken_outside(self):
    f = smalti.partition(flash, mesh=devices.mesh(3), in_specs=HEADS)
    assert_same(jax.jit(with_gradients(f))(*qkv(4)), with_gradients(attention)(*qkv(4)), 1e-4)

  @parameterized.parameters("map", "vmap")
  def test_paged_attention_one_head_at_a_time(self, how):
    lengths, table = np.array([50, 7], np.int32), np.array([[3, 1, 7, 4], [0, 6, 2, 5]], np.int32)

    def one_head(q, k, v, lengths):
      call = functools.partial(paged_attention.paged_attention, pages_per_compute_block=2)
      return call(q[:, None], k[None], v[None], lengths, table)[:, 0]

    def fn(*qkv):
      heads = (*qkv, jnp.tile(lengths, (5, 1)))
      return jax.vmap(one_head)(*heads) if how == "vmap" else lax.map(lambda h: one_head(*h), heads)

    q, k, v = normal(0, 5, 2, 128) / 11, normal(1, 5, 8, 16, 128), normal(2, 5, 8, 16, 128)
    f = check(fn, (3,), (q, k, v), X)
    keys, values = (pages[:, table].reshape(5, 2, 64, 128) for pages in (k, v))
    logits = np.where(
      np.arange(64) < lengths[:, None], np.einsum("hbd,hbkd->hbk", q, keys), -np.inf
    )
    assert_same(f(q, k, v), jnp.einsum("hbk,hbkd->hbd", jax.nn.softmax(logits), values), 2e-2)
    self.assertEmpty(f.plan(q, k, v).collectives)


def column_sums(x, blocks=(8, 128), **options):
  """The sum of each block's rows, padding and all. Adding one makes a shard's padding differ."""

  def kernel(x_ref, o_ref):
    o_ref[...] = x_ref[...].sum(0, keepdims=True) + x_ref[...].max()

  grid = tuple(map(pl.cdiv, x.shape, blocks))
  out = jax.ShapeDtypeStruct((grid[0], x.shape[1]), x.dtype)
  specs = [pl.BlockSpec(shape, lambda i, j: (i, j)) for shape in (blocks, (1, blocks[1]))]
  call = pl.pallas_call(kernel, out, grid=grid, in_specs=specs[:1], out_specs=specs[1], **options)
  return call(x + 1)


class EdgeBlockTest(parameterized.TestCase):
  @parameterized.product(
    [
      {"shape": (13, 128), "mesh": (2,), "spec": X},
      {"shape": (35, 128), "mesh": (4,), "spec": X},  # The last shard is empty.
      {"shape": (5, 128), "mesh": (2,), "spec": X},
      {"shape": (19, 300), "mesh": (2, 2), "spec": P("x", "y")},
    ],
    chip=[None, "tpu-v5e"],
  )
  def test_holds_what_it_does_on_one_device(self, shape, mesh, spec, chip):
    with smalti.enabled(chip):
      check(column_sums, mesh, [ramp(*shape)], spec)

  def test_in_the_interpreter_of_jax(self):
    check(functools.partial(column_sums, interpret=True), (3,), [ramp(35, 128)], X)

  def test_vmapped(self):
    with smalti.enabled():
      check(jax.vmap(column_sums), (2, 2), [ramp(3, 21, 128)], P("x", "y"))


class ReplicatedTest(KernelTestCase):
  def assert_replicated(self, fn, x, want, reason):
    with self.assertWarnsRegex(UserWarning, rf"kernels_test.py:\d+: pallas_call .*{reason}"):
      f = check(fn, (4,), [x], X, gathers=True)
    assert_same(f(x), want)
    self.assertRegex(str(f.plan(x)), reason)

  def test_scratch_that_carries_even_on_a_parallel_axis(self):
    def kernel(x_ref, o_ref, total_ref):
      @pl.when(pl.program_id(0) == 0)
      def _():
        total_ref[...] = jnp.zeros_like(total_ref)

      total_ref[...] += x_ref[...]
      o_ref[...] = total_ref[...]

    fn = functools.partial(
      by_rows,
      kernel,
      scratch_shapes=[pltpu.VMEM((8, 128), np.float32)],
      compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )
    x = ramp(32, 128)
    self.assert_replicated(fn, x, x.reshape(4, 8, 128).cumsum(0).reshape(x.shape), "may carry data")

  def test_scratch_that_is_only_partly_overwritten(self):
    def kernel(x_ref, o_ref, pair_ref):
      pair_ref[0] = x_ref[...]
      o_ref[...] = jnp.where(pl.program_id(0) > 0, pair_ref[1], 0)
      pair_ref[1] = pair_ref[0]

    fn = functools.partial(by_rows, kernel, scratch_shapes=[pltpu.VMEM((2, 8, 128), np.float32)])
    x = ramp(32, 128)
    self.assert_replicated(fn, x, np.pad(x[:-8], ((8, 0), (0, 0))), "may carry data")

  def test_an_output_block_that_is_revisited(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] * pl.program_id(0)

    rows = pl.BlockSpec((8, 128), lambda _, i: (i, 0))
    fn = lambda x: pl.pallas_call(kernel, x, grid=(2, 4), in_specs=[rows], out_specs=rows)(x)
    self.assert_replicated(fn, ramp(32, 128), ramp(32, 128), "comes back to blocks")


class LoweringTest(parameterized.TestCase):
  """With Smalti's kernel compiler off, the partitioned program goes to JAX's own backends."""

  def test_for_a_tpu(self):
    f = smalti.partition(with_gradients(flash), mesh=devices.mesh(3), in_specs=HEADS)
    text = jax.jit(f).trace(*qkv(5)).lower(lowering_platforms=("tpu",)).as_text()
    self.assertEqual(text.count("tpu_custom_call"), 3)
    self.assertIn("tensor<1x2x256x128xf32>", text)
    self.assertNotIn("all_gather", text)

  def test_for_an_abstract_tpu(self):
    chip = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = jax.sharding.AbstractMesh((3,), ("x",), abstract_device=chip)
    text = smalti.partition(add_block_number, mesh=mesh, in_specs=X).lower(ramp(83, 128)).as_text()
    self.assertIn("tpu_custom_call", text)

  def test_a_gpu_kernel_gets_its_offset_as_an_operand(self):
    triton = releases.Module("pltriton")

    fn = functools.partial(
      add_block_number, compiler_params=triton.CompilerParams(), interpret=True
    )
    x = ramp(83, 128)
    f = check(fn, (3,), [x], X)
    assert_same(f(x), numbered(x))


if __name__ == "__main__":
  absltest.main()
