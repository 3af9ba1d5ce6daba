"""Which kernels `smalti.check` finds, and what it makes of errors that are not its rules'."""

import functools
import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.check import check_test_util as util
from smalti.pallas.check import libtpu
from smalti.pallas.check.check_test_util import MIB, blocked, f32
from smalti.pallas.compat import probe
from smalti.pallas.compat import releases_test_util as releases
from smalti.pallas.integration import compiler, settings

jax.config.update("jax_num_cpu_devices", 4)

X, ROWS = f32(64, 128), jax.P("x")
GOOD, BAD = blocked(X, (8, 128), name="good"), blocked(X, (3, 128), name="bad")


class FindingTest(util.TestCase):
  @parameterized.named_parameters(
    ("jit", jax.jit(BAD)),
    ("loop", lambda x: lax.fori_loop(0, 3, lambda _, x: BAD(x), x)),
    ("branch", lambda x: lax.cond(x[0, 0] > 0, BAD, lambda x: x, x)),
    ("twice", lambda x: BAD(blocked(X, (3, 128), name="bad")(x))),
    ("platform", lambda x: lax.platform_dependent(x, tpu=BAD, default=GOOD)),
    ("interpreted", blocked(X, (3, 128), name="bad", interpret=True)),
    ("simulated", blocked(X, (3, 128), name="bad", interpret=pltpu.InterpretParams())),
    ("printing", lambda x: (jax.debug.print("{}", x, ordered=True), BAD(x))),
    ("callback", lambda x: BAD(jax.pure_callback(np.sin, X, x))),
    ("vmap", lambda x: jax.vmap(BAD)(jnp.stack([x, x]))),
  )
  def test_finds_the_kernel(self, function):
    report = smalti.check(function, X)
    self.assertEqual([kernel.name for kernel in report.kernels], ["bad"])
    self.assertEqual({d.code for d in report.diagnostics}, {"block-shape"})

  def test_calls_that_differ_only_in_their_results_are_both_checked(self):
    def fill(o_ref):
      o_ref[...] = jnp.ones_like(o_ref)

    spec = pl.BlockSpec((3, 128), lambda i: (0, 0))
    calls = [pl.pallas_call(fill, f32(rows, 128), grid=(1,), out_specs=spec) for rows in (64, 3)]
    report = smalti.check(lambda: [call() for call in calls])
    self.assertLen(report.kernels, 2)
    self.assertFinds(report, "block-shape")

  def test_each_kernel_has_its_own_findings(self):
    report = smalti.check(lambda tree: BAD(GOOD(tree["x"])), {"x": np.zeros(X.shape, X.dtype)})
    found = {kernel.name: len(kernel.diagnostics) for kernel in report.kernels}
    self.assertEqual(found, {"good": 0, "bad": 2})

  @parameterized.parameters(
    ("tpu-v5e", lambda body: pl.pallas_call(body, X)),
    ("h100", lambda body: plgpu.kernel(body, out_type=X)),
  )
  def test_callable_object_goes_by_its_class(self, chip, launch):
    class Doubler:
      def __call__(self, x_ref, o_ref):
        o_ref[...] = x_ref[...] * 2

    (kernel,) = smalti.check(launch(Doubler()), X, chip=chip).kernels
    self.assertEqual(kernel.name, "Doubler")
    self.assertIn("def __call__", kernel.place.source)

  def test_kernel_that_knows_its_device(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + lax.axis_index("x")

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x"), "check_vma": False}
    report = smalti.check(
      jax.shard_map(blocked(X, (8, 128), kernel), mesh=mesh, **specs), f32(128, 128)
    )
    self.assertFinds(report, None)
    self.assertEqual(report.kernels[0].explain().gap, "")

  def test_pl_kernel(self):
    def body(x_ref, o_ref, buffer):
      pltpu.sync_copy(x_ref, buffer)
      pltpu.sync_copy(buffer, o_ref)

    def function(x):
      mesh, scratch = releases.tensor_core_mesh("core"), [pltpu.VMEM(x.shape, x.dtype)]
      return pl.kernel(body, out_type=x, mesh=mesh, scratch_types=scratch)(x)

    report = smalti.check(function, f32(8192, 1024), chip="tpu-v5p")
    self.assertFinds(report, "vmem-limit")
    self.assertEqual(report.kernels[0].memory_bytes["vmem"], 32 * MIB)

  def test_kernel_that_is_handed_a_semaphore(self):
    def start(x_ref, o_ref, semaphore):
      pltpu.make_async_copy(x_ref, o_ref, semaphore).start()

    def finish(x_ref, pending_ref, semaphore, o_ref):
      pltpu.make_async_copy(x_ref, o_ref, semaphore).wait()

    def function(x):
      hbm, cell = util.ANY, pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
      types = X, pltpu.SemaphoreType.DMA(())
      begun = pl.pallas_call(start, types, in_specs=[hbm], out_specs=(hbm, cell))(x)
      specs = {"in_specs": [hbm, hbm, cell], "out_specs": hbm, "input_output_aliases": {1: 0}}
      return pl.pallas_call(finish, X, **specs)(x, *begun)

    report = smalti.check(function, X)
    self.assertFinds(report, None)
    self.assertEqual([kernel.name for kernel in report.kernels], ["start", "finish"])

  def test_function_sees_the_chip_and_nothing_is_compiled(self):
    seen = []

    def function(x):
      seen.append(pltpu.get_tpu_info().generation)
      return GOOD(x)

    with mock.patch.object(compiler, "load", side_effect=AssertionError):
      self.assertFinds(smalti.check(function, X, chip="tpu-v6e"), None)
    self.assertEqual(seen, [6])
    self.assertIsNone(settings.current())

  def test_no_kernel(self):
    report = smalti.check(jnp.sin, X)
    self.assertEqual((report.ok, report.kernels), (True, []))
    self.assertIn("no Pallas kernel", str(report))


class ErrorsTest(util.TestCase):
  def test_error_of_jax_lowering_has_the_line(self):
    def kernel(x_ref, o_ref):
      x = x_ref[...]
      o_ref[...] = jnp.sort(x)

    report = smalti.check(blocked(X, (8, 128), kernel), X)
    self.assertIn("`sort`", self.assertFinds(report, "jax-lowering", at="jnp.sort").hint)

  def test_error_of_mlir_has_no_stack_in_its_message(self):
    x = jax.ShapeDtypeStruct(X.shape, jnp.complex64)
    found = self.assertFinds(smalti.check(blocked(x, (8, 128)), x), "jax-lowering", at="x_ref[...]")
    self.assertIn("elementType", found.message)
    self.assertNotIn(".py", found.message)

  def test_error_while_tracing_has_the_line(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[:4]

    self.assertFinds(smalti.check(blocked(X, (8, 128), kernel), X), "trace", at="x_ref[:4]")

  def test_block_with_no_index_map_has_the_line_of_the_call(self):
    def function(x):
      specs = {"in_specs": [pl.BlockSpec((3, 128))], "out_specs": pl.BlockSpec()}
      return pl.pallas_call(util.copy_kernel, f32(3, 128), grid=(2,), **specs)(x)

    self.assertFinds(smalti.check(function, X), "block-shape", at="pl.pallas_call(")

  def test_mistakes_of_the_caller_raise(self):
    with self.assertRaisesRegex(ValueError, "Did you mean 'tpu-v5e'"):
      smalti.check(GOOD, X, chip="tpu-v5ee")
    with self.assertRaisesRegex(ValueError, "needs a chip"):
      smalti.check(GOOD, X, chip=None)
    for args in (X, X), (lambda x, y: x, X):
      with self.assertRaises(TypeError):
        smalti.check(*args)


def _sharded(shape, mesh_shape=(4,), spec=ROWS):
  devices = np.reshape(jax.devices(), mesh_shape)
  mesh = jax.sharding.Mesh(devices, ("x", "y")[: len(mesh_shape)])
  return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, spec))


def _by_rows(x, rows=8):
  return blocked(f32(*x.shape), (rows, 128))(x)


def _custom(local):
  def partition(mesh, args, _):
    return mesh, local, args[0].sharding, (args[0].sharding,)

  function = custom_partitioning(lambda x: x)
  function.def_partition(partition=partition, sharding_rule="i j -> i j")
  return function


class ShardingTest(util.TestCase):
  @parameterized.parameters((jax.P("x"),), (jax.P(),))
  def test_kernel_outside_shard_map(self, spec):
    def function(x):
      return pl.pallas_call(util.copy_kernel, X)(x)

    x = _sharded(X.shape, spec=spec)
    found = self.assertFinds(smalti.check(function, x), "jax-lowering", at="pl.pallas_call")
    self.assertIn("shard_map", found.hint)
    with smalti.enabled("tpu-v5e", strict=True):
      with self.assertRaisesRegex(NotImplementedError, "cannot be automatically partitioned"):
        jax.jit(function).lower(x)

  @parameterized.parameters(({"x"}, "jax-lowering"), ({"x", "y"}, None))
  def test_shard_map_must_be_over_every_axis(self, axes, code):
    x = _sharded(X.shape, (2, 2))
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x"), "check_vma": False}
    function = jax.shard_map(_by_rows, mesh=x.sharding.mesh, axis_names=axes, **specs)
    self.assertFinds(smalti.check(function, x), code)

  def test_shardings_of_a_jit_and_a_kernel_with_no_operand(self):
    def fill(o_ref):
      o_ref[...] = jnp.ones_like(o_ref)

    function = jax.jit(lambda: pl.pallas_call(fill, X)(), out_shardings=_sharded(X.shape).sharding)
    self.assertFinds(smalti.check(function), "jax-lowering")

  def test_a_gpu_gathers_the_arguments(self):
    function = plgpu.kernel(util.copy_kernel, out_type=X)
    self.assertFinds(smalti.check(function, _sharded(X.shape), chip="h100"), None)

  @parameterized.parameters((12, True), (24, False))
  def test_custom_partitioning_is_checked_by_the_shard(self, total, is_ok):
    function = _custom(lambda x: _by_rows(x, 3))  # A block of three rows must be the whole shard.
    report = smalti.check(lambda x: function(x + 1), _sharded((total, 128)))
    self.assertLen(report.kernels, 1)
    self.assertEqual({d.code for d in report.diagnostics}, set() if is_ok else {"block-shape"})
    with smalti.enabled("tpu-v5e", strict=True):
      lowered = jax.jit(function).lower(_sharded((total, 128)))
      lowered.compile() if is_ok else self.assertRaisesRegex(
        Exception, "divisible", lowered.compile
      )

  def test_error_in_a_shard(self):
    report = smalti.check(_custom(lambda x: x[:1] + x[:3].T), _sharded(X.shape))
    self.assertFinds(report, "jax-lowering", at="x[:3].T")

  def test_partitioned_function_and_its_uneven_results(self):
    def kernel(x_ref, o_ref, spare_ref):
      spare_ref[...] = o_ref[...] = x_ref[...]

    def function(x):
      scratch = [pltpu.VMEM((8, 128), jnp.float32)]
      return blocked(f32(*x.shape), (8, 128), kernel, scratch_shapes=scratch)(x)

    sharding = _sharded(X.shape).sharding
    x = smalti.device_put(np.zeros((70, 128), np.float32), sharding)
    split = smalti.partition(function)
    for checked in split, lambda x: split(x), functools.partial(split):
      report = smalti.check(checked, x)
      self.assertFinds(report, None)
      names = [buffer.name for buffer in report.kernels[0].budgets[0].buffers]
      self.assertEqual(names, ["x_ref", "o_ref", "spare_ref"])
    self.assertIn("shard_map", self.assertFinds(smalti.check(function, x), "jax-lowering").hint)


class ArgumentsTest(util.TestCase):
  def test_what_is_no_array_is_passed_as_it_is(self):
    options, seen = {"rows": 3, "names": ["a"]}, []

    def function(tree, given, *, scale, mode):
      seen.extend([given is options, tree["n"], mode])
      return _by_rows(tree["x"] * scale, given["rows"]), "done"

    report = smalti.check(function, {"x": X, "n": 3}, options, scale=f32(), mode="fast")
    self.assertEqual(seen, [True, 3, "fast"])
    self.assertEqual({d.code for d in report.diagnostics}, {"block-shape"})

  def test_static_arguments_and_options_of_a_jit(self):
    x, options = f32(8192, 128 * 8), {"xla_tpu_scoped_vmem_limit_kib": 80 << 10}

    def function(x, rows):
      return blocked(f32(*x.shape), (rows, 1024))(x)

    self.assertFinds(smalti.check(jax.jit(function, static_argnums=1), x, 4096), "vmem-limit")
    roomy = jax.jit(function, static_argnames="rows", compiler_options=options)
    report = smalti.check(functools.partial(roomy, rows=4096), x)
    self.assertFinds(report, None)
    self.assertIn("set by compiler_options", str(report))

  @parameterized.parameters((8, set()), (3, {"block-shape"}), (1 << 15, {"vmem-limit"}))
  def test_symbolic_shapes(self, rows, codes):
    def function(x):
      spec = pl.BlockSpec((rows, 128), lambda i: (i, 0))
      specs = {"grid": (x.shape[0] // rows,), "in_specs": [spec], "out_specs": spec}
      return pl.pallas_call(util.copy_kernel, f32(*x.shape), **specs)(x)

    (n,) = jax.export.symbolic_shape("n")
    report = smalti.check(function, f32(rows * n, 128))
    self.assertEqual({d.code for d in report.diagnostics}, codes, report)
    self.assertLen(report.kernels, 1)
    self.assertIn("copy_kernel", report.to_html())

  def test_symbolic_block(self):
    (n,) = jax.export.symbolic_shape("n")
    x = f32(n, 128)
    with probe.require("jax._src.pallas.core:pallas_export_experimental")(True):
      report = smalti.check(pl.pallas_call(util.copy_kernel, x), x)
    self.assertFinds(report, "symbolic-shape", severity="warning")


class LibtpuTest(util.TestCase):
  """With a stand-in for the worker; //tests:libtpu has the real one."""

  def check(self, function, x, worker):
    def start():
      pipes = {"stdin": -1, "stdout": -1, "text": True}
      return libtpu.subprocess.Popen([sys.executable, "-c", worker], **pipes)

    self.addCleanup(libtpu._stop)
    self.enter_context(mock.patch.dict(os.environ, SMALTI_LIBTPU="1"))
    self.enter_context(mock.patch.object(libtpu, "_start", start))
    self.enter_context(mock.patch.object(libtpu, "_is_installed", lambda: True))
    return smalti.check(function, x)

  def test_says_that_it_was_not_asked(self):
    self.assertIn("libtpu not asked: it is switched off", str(smalti.check(GOOD, X)))

  def test_refusal_is_an_error(self):
    report = self.check(GOOD, X, """input(); print('{"complaint": "no such pattern"}')""")
    self.assertIn("no such pattern", self.assertFinds(report, "libtpu").message)

  def test_it_has_the_last_word(self):
    x = f32(8192, 1024)
    report = self.check(blocked(x, (4096, 1024)), x, """input(); print('{"complaint": null}')""")
    self.assertFinds(report, None)
    self.assertIn("libtpu accepted", str(report))

  def test_its_death_is_reported(self):
    self.assertIn("status 7 and no verdict", str(self.check(GOOD, X, "input(); exit(7)")))


if __name__ == "__main__":
  absltest.main()
