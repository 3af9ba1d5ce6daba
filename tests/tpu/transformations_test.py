"""Kernels under vmap, differentiation and the fuser."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import fuser
from jax.experimental.pallas import tpu as pltpu

from smalti.tests import harness
from smalti.tests.kernels import assert_same, sample

ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))


def _numbered_product(x, y, **options):
  def kernel(x_ref, y_ref, o_ref):
    o_ref[...] = x_ref[...] * y_ref[...] + pl.program_id(0) * pl.num_programs(0)

  shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
  call = pl.pallas_call(kernel, shape, grid=(2,), in_specs=[ROWS] * 2, out_specs=ROWS, **options)
  return call(x, y)


def _numbered_reference(x, y):
  return x * y + jnp.arange(16)[:, None] // 8 * 2


class VmapTest(harness.TpuTestCase):
  def test_a_named_axis_stays_itself_under_vmap(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + 10 * jax.lax.axis_index("i") + jax.lax.axis_index("j")

    x, tile = np.zeros((4, 16, 384), np.int32), pl.BlockSpec((8, 128), lambda i, j: (i, j))
    call = pl.pallas_call(kernel, x[0], grid=(("i", 2), ("j", 3)), in_specs=[tile], out_specs=tile)
    assert_same(jax.vmap(call)(x), x + np.int32(10 * (np.c_[:16] // 8) + np.r_[:384] // 128))

  @parameterized.product(axes=[(0, 0), (None, 0), (1, None)], aliases=[{}, {0: 0}])
  def test_axes(self, axes, aliases):
    shapes = {None: (16, 128), 0: (3, 16, 128), 1: (16, 3, 128)}
    args = [sample(shapes[axis], seed=i) for i, axis in enumerate(axes)]
    product = functools.partial(_numbered_product, input_output_aliases=aliases)
    assert_same(jax.vmap(product, axes)(*args), jax.vmap(_numbered_reference, axes)(*args))

  def test_nested(self):
    x, y = sample((2, 16, 128)), sample((3, 16, 128), seed=1)
    got, want = (
      jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, y)
      for f in (_numbered_product, _numbered_reference)
    )
    assert_same(got, want)

  def test_batched_scalar_prefetch_and_dynamic_grid_with_scratch(self):
    def kernel(order_ref, x_ref, o_ref, total):
      pl.when(pl.program_id(0) == 0)(lambda: total.__setitem__(..., jnp.zeros(total.shape)))
      total[...] += x_ref[...]
      o_ref[...] = total[...]

    def sum_blocks(count, order, x):
      spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(count,),
        in_specs=[pl.BlockSpec((None, 8, 128), lambda i, order: (order[i], 0, 0))],
        scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)],
      )
      return pl.pallas_call(kernel, sample((8, 128)), grid_spec=spec)(order, x)

    counts, orders, x = np.int32([1, 3]), np.int32([[2, 0, 1], [1, 1, 0]]), sample((2, 3, 8, 128))
    want = np.stack([x[i, orders[i, :count]].sum(0) for i, count in enumerate(counts)])
    assert_same(jax.vmap(sum_blocks)(counts, orders, x), want)


class DerivativeTest(harness.TpuTestCase):
  def test_jvp(self):
    def function(x):
      return jnp.tanh(x) * jnp.exp(x.max(1, keepdims=True))

    def kernel(x_ref, o_ref):
      o_ref[...] = function(x_ref[...])

    x, dx = sample((16, 128)) / 4, sample((16, 128), seed=1)
    call = pl.pallas_call(kernel, x, grid=(2,), in_specs=[ROWS], out_specs=ROWS)
    assert_same(jax.jvp(call, [x], [dx]), jax.jvp(function, [x], [dx]), tolerance=1e-5)

  def test_custom_vjp_under_remat_and_scan(self):
    @jax.custom_vjp
    def square(x):
      return _numbered_product(x, x)

    square.defvjp(
      lambda x: (square(x), x), lambda x, g: (_numbered_product(2 * x, g) - square(0 * x),)
    )

    def loss(f, x):
      return jax.lax.scan(lambda x, _: (jax.checkpoint(f)(x), None), x, length=2)[0].sum()

    x = sample((16, 128))
    want = jax.grad(loss, 1)(lambda x: _numbered_reference(x, x), x)
    assert_same(jax.grad(loss, 1)(square, x), want)


@fuser.fusible
def _fusible_matmul(x, y, z):
  """Computes the producers of its operands, and the consumer of its result, block by block."""
  out = jax.ShapeDtypeStruct((x.shape[0], y.shape[1]), jnp.float32)
  grid = out.shape[0] // 128, out.shape[1] // 128
  specs = [
    pl.BlockSpec((128, x.shape[1]), lambda i, j, *_: (i, 0)),
    pl.BlockSpec((y.shape[0], 128), lambda i, j, *_: (0, j)),
    pl.BlockSpec((128, 128), lambda i, j, *_: (i, j)),
  ]
  pulled, values, value_specs = [], [], []
  for fusion, args, spec in zip((x, y, z or (lambda v: v)), ((), (), (out,)), specs):
    function, arrays, _ = fuser.get_fusion_values(fusion, *args)
    pull = fuser.pull_block_spec(function, spec, grid_len=2)
    blockwise, (array_specs, *_), _ = pull(arrays, *args)
    pulled.append(blockwise)
    values.append(arrays)
    value_specs.append(array_specs)
  (result,) = jax.tree.leaves(jax.eval_shape(function, arrays, out))

  def kernel(x_refs, y_refs, z_refs, o_ref):
    ids = pl.program_id(0), pl.program_id(1)
    left, right, finish = (
      functools.partial(f, ids, (), jax.tree.map(lambda ref: ref[...], refs))
      for f, refs in zip(pulled, (x_refs, y_refs, z_refs))
    )
    (o_ref[...],) = jax.tree.leaves(finish(left() @ right()))

  return pl.pallas_call(kernel, result, grid=grid, in_specs=value_specs, out_specs=specs[2])(
    *values
  )


class FuserTest(harness.TpuTestCase):
  @parameterized.named_parameters(
    ("elementwise", lambda mm, x, y: jax.nn.relu(mm(x * 2, y - 1) + 1).astype(jnp.bfloat16)),
    ("transpose_and_slice", lambda mm, x, y: mm(x.T, y[:, 128:]) * x[:, :128]),
    ("concatenate", lambda mm, x, y: mm(jnp.concatenate([x, y]), y)),
    ("mask", lambda mm, x, y: jnp.tril(mm(x, y))),
  )
  def test_fused_matmul(self, program):
    x, y = sample((256, 256)), sample((256, 256), seed=1)
    got = jax.jit(fuser.fuse(functools.partial(program, _fusible_matmul)))(x, y)
    assert_same(got, program(jnp.matmul, x, y))

  def test_custom_fusion_takes_its_kernel_definition(self):
    double = fuser.custom_fusion(lambda x: (2 * x,))
    double.def_pull_block_spec(lambda specs: specs)
    double.def_eval_rule(lambda _, x: double(x))
    double.def_pallas_impl(lambda x: (x + x,))

    def kernel(x_ref, o_ref):
      (o_ref[...],) = double(x_ref[...])

    x = sample((8, 128))
    assert_same(pl.pallas_call(kernel, x)(x), 2 * x)


if __name__ == "__main__":
  absltest.main()
