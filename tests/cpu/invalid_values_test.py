"""Under `jax_debug_nans` and `jax_debug_infs`: where the value that reached an output was made."""

import contextlib
import inspect
import io

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.kernels import like

jax.config.update("jax_num_cpu_devices", 2)

_ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
_ANY = pl.BlockSpec(memory_space=pl.ANY)
_ONES = np.ones((24, 128), np.float32)


def _with(value, *positions):
  x = _ONES.copy()
  for position in positions:
    x[position] = value
  return x


def _line(function, text="# Here."):
  lines, first = inspect.getsourcelines(function)
  return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def _by_rows(kernel, rows=24, **options):
  options = {"in_specs": [_ROWS], "out_specs": _ROWS, **options}
  return pl.pallas_call(kernel, like(_ONES[:rows]), grid=-(-rows // 8), **options)


def _root(x_ref, o_ref):
  x = x_ref[...]
  harmless = jnp.where(x > 1, jnp.log(x - 1.5), 0)
  root = jnp.sqrt(x)  # Here.
  o_ref[...] = jnp.tanh(root * 2) + harmless


def _through_dot_and_sum(x_ref, o_ref):
  root = jnp.sqrt(x_ref[...])  # Here.
  o_ref[...] = (root.astype(jnp.bfloat16) @ jnp.ones((128, 128), jnp.bfloat16)).sum(0) + x_ref[...]


def _through_control_flow(x_ref, o_ref):
  def body(i, carry):
    return lax.cond(i == 1, jnp.sqrt, lambda x: x.T.T * 1, carry)  # Here.

  o_ref[...] = jnp.concatenate(jnp.split(lax.fori_loop(0, 3, body, x_ref[...]), 2)[::-1])


def _through_scratch(x_ref, o_ref):
  def scoped(a, b, done):
    a[...] = jnp.sqrt(x_ref[...])  # Here.
    pltpu.async_copy(a, b, done).wait()
    o_ref[...] = b.reshape(4, 256)[...].reshape(8, 128) + 1

  pl.run_scoped(scoped, *[pltpu.VMEM((8, 128), np.float32)] * 2, pltpu.SemaphoreType.DMA)


def _with_derivative(f):
  g = jax.custom_vjp(f)
  g.defvjp(lambda x: (f(x), None), lambda _, cotangent: (cotangent,))
  return jax.jit(lambda x: jax.vjp(jax.jit(g), x)[0])


class InvalidValuesTest(harness.TpuTestCase):
  def report(self, call, *args, flag=jax.debug_nans):
    with flag(True), contextlib.redirect_stdout(io.StringIO()):
      with self.assertRaises(FloatingPointError) as raised:
        call(*args)
    return str(raised.exception)

  @parameterized.parameters(
    (_root, "[19, 5]"),
    (_through_dot_and_sum, "[16, 0]"),
    (_through_control_flow, "[23, 5]"),
    (_through_scratch, "[19, 5]"),
  )
  def test_line_step_and_element(self, kernel, output):
    report = self.report(_by_rows(kernel), _with(-1, (19, 5)))
    self.assertIn(f"(nan) encountered in output 0 of kernel `{kernel.__name__}`", report)
    self.assertIn(f"element {output} of `o_ref`", report)
    origin = f"`sqrt`, in kernel `{kernel.__name__}` at {_line(kernel)}, grid position (2)"
    self.assertIn(f"{origin}, at element [3, 5]", report)

  def test_what_is_selected_away_is_no_error(self):
    with jax.debug_nans(True):
      np.testing.assert_allclose(jax.jit(_by_rows(_root))(_ONES), np.tanh(2), rtol=1e-6)

  def test_an_accumulator_remembers_the_step_whose_value_it_kept(self):
    def kernel(x_ref, o_ref, total):
      @pl.when(pl.program_id(0) == 0)
      def _():
        total[...] = jnp.zeros_like(total)

      root = jnp.sqrt(x_ref[...])  # Here.
      total[...] += jnp.where(pl.program_id(0) > 0, root, 0)
      o_ref[...] = total[...]

    first = pl.BlockSpec((8, 128), lambda i: (0, 0))
    options = {
      "in_specs": [_ROWS],
      "out_specs": first,
      "scratch_shapes": [pltpu.VMEM((8, 128), "f4")],
    }
    call = pl.pallas_call(kernel, like(_ONES[:8]), grid=3, **options)
    report = self.report(call, _with(-1, (0, 0), (9, 7), (17, 7)))
    self.assertIn(f"{_line(kernel)}, grid position (1), at element [1, 7]", report)

  def test_each_flag_traces_its_own_kind(self):
    def kernel(x_ref, o_ref):
      large = jnp.exp(x_ref[...] * x_ref[...])
      o_ref[...] = large * (x_ref[...] > 0)

    report = self.report(_by_rows(kernel), _with(-20, (3, 5)))
    self.assertIn(f"`mul`, in kernel `kernel` at {_line(kernel, 'o_ref[...]')}", report)
    report = self.report(_by_rows(kernel), _with(20, (3, 5)), flag=jax.debug_infs)
    self.assertIn("(inf)", report)
    self.assertIn(f"`exp`, in kernel `kernel` at {_line(kernel, 'large =')}", report)

  def test_padding_inputs_and_unwritten_outputs(self):
    def sums(x_ref, o_ref):
      x = x_ref[...]  # Here.
      o_ref[...] = x + x.sum(0)

    report = self.report(_by_rows(sums, rows=20), _ONES[:20])
    self.assertRegex(report, rf"a read of `x_ref`.*{_line(sums)}, grid position \(2\).*\[4, 0\]")
    report = self.report(_by_rows(sums), _with(np.nan, (9, 1)))
    self.assertRegex(report, r"a read of `x_ref`.*grid position \(1\), at element \[1, 1\]")

    def half(x_ref, o_ref):
      o_ref[:4] = x_ref[:4]

    self.assertRegex(self.report(_by_rows(half), _ONES), r"\[4, 0\] of `o_ref`.*never written")

  @parameterized.named_parameters(
    ("jit", jax.jit),
    ("custom_vjp", _with_derivative),
    ("sanitized", smalti.enabled("tpu-v5e", sanitize=True)),
    ("scan", lambda f: jax.jit(lambda x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0])),
    ("cond", lambda f: jax.jit(lambda x: lax.cond(x[0, 0] > 0, f, jnp.abs, x))),
  )
  def test_inside_other_things(self, around):
    report = self.report(around(_by_rows(_root)), _with(-1, (19, 5)))
    self.assertIn(f"{_line(_root)}, grid position (2), at element [3, 5]", report)
    self.assertEqual(report.count("It comes from"), 1)

  def test_made_on_another_device(self):
    def kernel(x_ref, o_ref, root, send, receive):
      root[...] = jnp.sqrt(x_ref[...])  # Here.
      pltpu.async_remote_copy(root, o_ref, send, receive, (1 - lax.axis_index("x"),)).wait()

    scratch = [pltpu.VMEM((12, 128), "f4"), *[pltpu.SemaphoreType.DMA] * 2]
    call = pl.pallas_call(kernel, like(_ONES[:12]), out_specs=_ANY, scratch_shapes=scratch)
    specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
    f = jax.jit(jax.shard_map(call, mesh=jax.sharding.Mesh(jax.devices(), ("x",)), **specs))
    report = self.report(f, _with(-1, (19, 5)))
    self.assertRegex(report, rf"device 0: .*\[7, 5\].*\ndevice 1: .*{_line(kernel)}.*\[7, 5\]")

  @parameterized.parameters(jax.jit, lambda f: f)
  def test_kernel_that_updates_a_ref(self, around):
    def f(x):
      ref, cores = jax.new_ref(x), releases.tensor_core_mesh("core", num_cores=1)

      @pl.kernel(mesh=cores, scratch_types=[pltpu.VMEM(x.shape, x.dtype)])
      def kernel(buffer):
        pltpu.sync_copy(ref, buffer)
        buffer[...] = jnp.sqrt(buffer[...])  # Here.
        pltpu.sync_copy(buffer, ref)

      kernel()
      return ref[...]

    report = self.report(around(f), jnp.asarray(_with(-1, (19, 5))))
    self.assertIn(f"{_line(f)}, at element [19, 5]", report)

  def test_gpu_kernel(self):
    def kernel(x_ref, o_ref, shared):
      rows = pl.ds(lax.axis_index("rows") * 8, 8)
      shared[...] = jnp.sqrt(x_ref[rows])  # Here.
      plgpu.commit_smem()
      plgpu.copy_smem_to_gmem(shared, o_ref.at[rows])
      plgpu.wait_smem_to_gmem(0)

    options = {"grid": (3,), "grid_names": ("rows",), "scratch_types": [plgpu.SMEM((8, 128), "f4")]}
    with smalti.enabled("h100"):
      call = plgpu.kernel(kernel, out_type=like(_ONES), **options)
      for f in call, jax.jit(call):
        report = self.report(f, _with(-1, (19, 5)))
        self.assertIn(f"{_line(kernel)}, grid position (2), at element [3, 5]", report)


if __name__ == "__main__":
  absltest.main()
