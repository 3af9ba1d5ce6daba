"""The layouts that we infer, against those that JAX's own lowering prints."""

import contextlib
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import smalti
from smalti.mosaic import layout as algebra
from smalti.mosaic.ir import ops
from smalti.mosaic.layout.layout_test_util import TCGEN05, WGMMA_TRANSPOSED
from smalti.mosaic.passes import simplify
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.pallas.frontend import mesh_call
from smalti.pallas.frontend.gpu import layouts
from smalti.pallas.frontend.semantics import Semantics
from smalti.tests import harness
from smalti.tests.gpu.kernels import (
  LANE,
  WARPGROUP,
  kernel,
  next_line,
  ramp,
  swizzled,
)

L = plgpu.Layout
show = functools.partial(plgpu.print_layout, "{}")
load = functools.partial(any_gpu.load, optimized=False)
store = functools.partial(any_gpu.store, optimized=False)
X = ramp(128, 128)


def printed(body, semantics, platform, *scratch):
  traced = jax.jit(kernel(body, X, *scratch, semantics=semantics)).trace(X)
  with contextlib.redirect_stdout(io.StringIO()) as text:
    traced.lower(lowering_platforms=(platform,))
  return text.getvalue().splitlines()


def plain_loads(x, out):
  for part in x[...], x[0], x[:3]:
    show(part)
    show(part.astype(np.float16))
  out[...] = x[...]


def splats(x, out):
  ones = jnp.ones(X.shape)
  show(ones)
  show(ones + load(x, layout=L.WGMMA))
  show(ones + load(x, layout=L.TCGEN05))


def rows_and_columns(x, out):
  for layout in L.WGMMA, L.TCGEN05, L.TCGEN05_TMEM_NATIVE:
    matrix = load(x, layout=layout)
    for axis in 0, 1:
      line = matrix.max(axis)
      show(line)
      show(matrix - plgpu.layout_cast(lax.broadcast_in_dim(line, X.shape, [1 - axis]), layout))


def rows_alone(x, out):
  for layout in L.WGMMA, L.TCGEN05:
    matrix = lax.broadcast_in_dim(load(x.at[0], layout=layout.reduce(1)), X.shape, [0])
    show(matrix)
    store(out, matrix)


def column_alone(x, out):
  matrix = lax.broadcast_in_dim(load(x.at[0], layout=L.WGMMA.reduce(0)), X.shape, [1])
  show(matrix)
  store(out, matrix)


def column_to_two_layouts(x, out):
  column = load(x.at[0], layout=L.WGMMA.reduce(0))
  for layout in L.WGMMA, L.TCGEN05:
    matrix = lax.broadcast_in_dim(column, X.shape, [1])
    show(plgpu.layout_cast(matrix, layout))
    store(out, plgpu.layout_cast(lax.broadcast_in_dim(column, X.shape, [1]), layout))


def casts(x, out):
  for old, new in (L.WGMMA, L.WGMMA_TRANSPOSED), (L.TCGEN05, L.TCGEN05_TRANSPOSED):
    before = load(x, layout=old).astype(np.float16)
    show(before)
    show(plgpu.layout_cast(before, new) * 2)
  show(load(x, layout=L.WG_STRIDED(X.shape, vec_size=4)) + 1)
  show(plgpu.broadcasted_iota(np.int32, X.shape, 1, layout=L.WGMMA_UPCAST_2X))


def control_flow(x, out):
  def step(i, total):
    show(total)
    return lax.cond(i > 1, lambda: total * 2, lambda: total + 1)

  total = lax.fori_loop(0, 4, step, load(x, layout=L.TCGEN05))
  show(total)
  show(total[:, :64])
  store(out, total)


def accumulator(x, out):
  def scoped(acc, a, b):
    plgpu.wgmma(acc, a, b)
    show(acc[...])
    show(acc[...].sum(1))
    store(out, acc[...])

  pl.run_scoped(scoped, plgpu.ACC(X.shape), swizzled(128, 64), swizzled(64, 128))


def tmem(x, out):
  def scoped(wide, packed, smem):
    for ref in wide, packed, smem:
      show(ref)
    show(plgpu.async_load_tmem(wide))

  packed = plgpu.TMEM(X.shape, np.float16, packed=True)
  pl.run_scoped(scoped, plgpu.TMEM.like(X), packed, swizzled(64, 64))


def tiled_memory(x, out):
  pl.run_scoped(lambda smem: show(smem[...]), swizzled(128, 64))


def from_a_later_use(x, out):
  early = load(x)
  show(early)
  store(out, plgpu.layout_cast(jnp.exp(early), L.TCGEN05))


def bias_from_its_consumer(x, out):
  bias = load(x.at[0])
  show(bias)
  store(out, load(x, layout=L.WGMMA) + lax.broadcast_in_dim(bias, X.shape, [0]))


def strided_broadcast(x, out):
  matrix = lax.broadcast_in_dim(x[0], X.shape, [1])
  show(matrix)
  out[...] = matrix


def reshapes(x, out):
  show(x[...].reshape(-1))
  show(load(x, layout=L.WGMMA).reshape(2, 64, 128))


BOTH = (
  *(plain_loads, splats, rows_and_columns, rows_alone, column_alone, casts, control_flow),
  *(accumulator, tmem, tiled_memory, strided_broadcast, reshapes),
)


def lowered(body):
  """The kernel as the frontend leaves it."""
  call = jax.make_jaxpr(kernel(body, X))(X).eqns[0].params["call"].eqns[-1]
  in_avals, out_avals = ([v.aval for v in side] for side in (call.invars, call.outvars))
  return mesh_call.lower(
    in_avals, out_avals, call.params, Semantics.of_call(call.params, None)
  ).kernel


@harness.virtual_only
class LayoutTest(harness.GpuTestCase):
  @parameterized.named_parameters(
    *((f"_{f.__name__}_{s.name}", f, s) for f in BOTH for s in (LANE, WARPGROUP)),
    *((f"_{f.__name__}", f, WARPGROUP) for f in (from_a_later_use, bias_from_its_consumer)),
  )
  def test_same_as_jax(self, body, semantics):
    if body is tmem:  # It prints the transforms of SMEM too.
      releases.require("jax.experimental.mosaic.gpu.dialect_lowering:pprint_transforms")
    with smalti.enabled("b200" if body is tmem else "h100"):
      theirs = printed(body, semantics, "cuda")
      self.assertNotEmpty(theirs)
      self.assertEqual(printed(body, semantics, "cpu"), theirs)

  @parameterized.parameters(LANE, WARPGROUP)
  def test_column_broadcast_to_two_layouts(self, semantics):
    self.assertEqual(printed(column_to_two_layouts, LANE, "cuda"), ["WGMMA", "TCGEN05"])
    self.assertEqual(printed(column_to_two_layouts, semantics, "cpu"), ["WGMMA", "TCGEN05"])
    f = kernel(column_to_two_layouts, X, semantics=semantics)
    np.testing.assert_array_equal(f(X), np.tile(X[0], (128, 1)))

  def test_broadcasts_that_differ_in_layout_stay_apart(self):
    result = lowered(column_to_two_layouts)
    self.assertEmpty(layouts.infer(result).relayouts)
    simplify.run(result)
    broadcasts = [op.layout for op in result.body.walk() if isinstance(op, ops.Broadcast)]
    self.assertEqual(broadcasts, [algebra.wgmma(), TCGEN05])

  def test_relayout_is_paid_at_its_cast(self):
    lines = []

    def body(x, out):
      rows = jnp.exp(load(x, layout=L.WGMMA))
      lines.append(next_line())
      columns = plgpu.layout_cast(rows, L.WGMMA_TRANSPOSED)
      store(out, columns)

    (paid,) = layouts.infer(lowered(body)).relayouts
    self.assertEqual((paid.old, paid.new), (algebra.wgmma(), WGMMA_TRANSPOSED))
    self.assertEqual([str(paid.location)], lines)

  def test_conflict_names_both_lines(self):
    lines = []

    def body(x, out):
      lines.append(next_line())
      a = any_gpu.load(x, layout=L.WGMMA, optimized=False)
      lines.append(next_line())
      b = any_gpu.load(x, layout=L.TCGEN05, optimized=False)
      store(out, jnp.exp(a) + jnp.tanh(b))

    with self.assertRaises(algebra.LayoutConflict) as raised:
      layouts.infer(lowered(body))
    self.assertCountEqual(map(str, raised.exception.locations), lines)
    with self.assertRaisesRegex(Exception, "Failed to infer"):
      printed(body, WARPGROUP, "cuda")
    np.testing.assert_allclose(kernel(body, X)(0 * X), 1)  # The CPU needs none of it.


if __name__ == "__main__":
  absltest.main()
