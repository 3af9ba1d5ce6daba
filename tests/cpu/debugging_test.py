"""What kernels print and assert, and how they show in HLO."""

import contextlib
import io
import os

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import checkify
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.kernels import assert_same, in_kernel, sample


def printed_by(function, *args):
  with contextlib.redirect_stdout(io.StringIO()) as output:
    function(*args)
    jax.effects_barrier()
  return output.getvalue()


class PrintTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled())

  def test_gpu_kernel_prints_an_element_a_line(self):
    def body(x, out):
      pl.debug_print("x {}!", x[...])
      pl.debug_print("second {}", x[0, 1])

    x = np.int32([[5, 6], [7, 8]])
    lines = ["x [0, 0]: 5!", "x [0, 1]: 6!", "x [1, 0]: 7!", "x [1, 1]: 8!", "second 6"]
    self.assertEqual(printed_by(plgpu.kernel(body, out_type=jax.typeof(x)), x).splitlines(), lines)

  @parameterized.parameters(
    (lambda x: pl.debug_print("It works!"), "It works!"),
    (lambda x: pl.debug_print("{} and {}", x[0, 1], x[1, 0] / 2), "1 and 1.5"),
    (
      lambda x: pl.debug_print("x:", x[0, 1] > 0, (-x[0, 1]).astype("uint32")),
      "x: True 4294967295",
    ),
    (lambda x: pl.debug_print("{} {{x}}", x[1].astype(jnp.bfloat16)), "[3.0 4.0 5.0] {x}"),
    (lambda x: pl.debug_print("x: {}", x), "x: [[0 1 2]\n [3 4 5]]"),
    (lambda x: pl.debug_print("{}", x[:, None]), str(np.arange(6).reshape(2, 1, 3))),
    (lambda x: jax.debug.print("{b} {0} {a:>3}", x[0, 2], a="s", b=x[0, :0]), "[] 2   s"),
    (lambda x: jax.debug.print("{}", {"k": (x[0, 1], x[0])}), "{'k': (1, [0 1 2])}"),
    (lambda x: pl.debug_print("{:.2f}|{:<3}|{:#04x}", x[0, 2] / 3, *x[1, :2]), "0.67|3  |0x04"),
    (lambda x: jax.debug.print("{}", x[1, 1], ordered=True), "4"),
  )
  def test_formats(self, show, want):
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    self.assertEqual(printed_by(in_kernel(lambda x: (show(x), x)), x), want + "\n")

  def test_steps_print_in_order(self):
    def kernel(o_ref):
      pl.debug_print("step {}", pl.program_id(0))
      o_ref[...] = jnp.exp(jnp.ones(o_ref.shape).cumsum(0))

    shape, spec = jnp.empty((20 * 256, 256)), pl.BlockSpec((256, 256), lambda i: (i, 0))
    run = pl.pallas_call(kernel, out_shape=shape, grid=(20,), out_specs=spec)
    self.assertEqual(printed_by(run), "".join(f"step {i}\n" for i in range(20)))


class CheckTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled())

  def test_debug_check_counts_only_when_enabled(self):
    def positive(x):
      pl.debug_check(x.min() > 0, "not {{all}} positive")
      return x

    assert_same(in_kernel(positive)(np.int32([1, -1])), np.int32([1, -1]))
    with pl.enable_debug_checks(True):
      with self.assertRaisesRegex(Exception, r"not \{all\} positive, in kernel .*debugging_test"):
        jax.block_until_ready(in_kernel(positive)(np.int32([1, -1])))
      assert_same(in_kernel(positive)(np.int32([1, 2])), np.int32([1, 2]))

  def test_checkify_check_shows_its_values(self):
    def small(x):
      checkify.check(x[1] < 2, "{} is above {limit}", x[1], limit=jnp.int32(2))
      return x

    with self.assertRaisesRegex(Exception, "check failed: 2.5 is above 2"):
      jax.block_until_ready(in_kernel(small)(np.float32([0, 2.5])))


def _spectrum(x):
  return jnp.fft.fft(x).real


def _noisy_spectrum(x):
  pltpu.prng_seed(1)
  return _spectrum(x + pltpu.prng_random_bits(x.shape))


_mystery_p = jax.extend.core.Primitive("mystery")
_mystery_p.def_abstract_eval(lambda x: x)


class NameTest(parameterized.TestCase):
  def test_hlo_has_the_kernels_name_and_line(self):
    def soft_max(x_ref, o_ref):
      o_ref[...] = x_ref[...]

    x = sample((3,))
    f = jax.jit(lambda x: pl.pallas_call(soft_max, x)(pl.pallas_call(soft_max, x, name="q/k")(x)))
    with smalti.enabled():
      lowered = f.lower(x)
    self.assertIn('name = "soft_max"', lowered.as_text())
    text = lowered.compile().as_text()
    self.assertRegex(text, r'%soft_max\S* = .* custom-call.*op_name="jit[^"]*soft_max" stack_frame')
    self.assertIn("%q_k", text)
    self.assertIn(os.path.basename(__file__), text)

  def test_kernel_on_a_mesh(self):
    def copy_in(x_ref, o_ref):
      pltpu.sync_copy(x_ref, o_ref)

    x, cores = sample((8, 128)), releases.tensor_core_mesh("core", num_cores=1)
    with smalti.enabled("tpu-v5e"):
      f = jax.jit(pl.kernel(copy_in, out_type=jax.typeof(x), mesh=cores))
      self.assertIn("%copy_in", f.lower(x).compile().as_text())


class FallbackTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled("tpu-v5e", fallback=True))
    self.x = sample((8, 128))

  def assert_falls_back(self, function):
    with self.assertWarnsRegex(UserWarning, "`fft`.*JAX's interpreter"):
      got = jax.jit(lambda x: function(x) + function(2 * x))(self.x)
    assert_same(got, 3 * _spectrum(self.x), tolerance=1e-4)

  @parameterized.parameters(False, True, pltpu.InterpretParams())
  def test_plain_kernel(self, interpret):
    self.assert_falls_back(in_kernel(_spectrum, interpret=interpret))

  def test_what_compiles_is_still_compiled(self):
    self.assertIn("smalti", in_kernel(jnp.negative).lower(self.x).as_text())

  def test_an_aliased_output_is_not_fetched_there_either(self):
    def kernel(x_ref, o_ref):
      o_ref[...] += _spectrum(x_ref[...])

    with self.assertWarnsRegex(UserWarning, "JAX's interpreter"):
      got = pl.pallas_call(kernel, self.x, input_output_aliases={0: 0})(self.x)
    self.assertTrue(np.isnan(got).all())

  def test_gpu_kernel(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = _spectrum(x_ref[...])

    with smalti.enabled("h100", fallback=True):
      self.assert_falls_back(plgpu.kernel(kernel, out_type=jax.typeof(self.x)))

  @parameterized.parameters(False, True, pltpu.InterpretParams())
  def test_it_is_advised_where_it_works(self, interpret):
    with smalti.enabled("tpu-v5e"):
      with self.assertRaisesRegex(smalti.UnsupportedError, r"`fft`.*fallback=True"):
        in_kernel(_spectrum, interpret=interpret)(self.x)

  @parameterized.product(
    [
      {"function": _mystery_p.bind, "reason": "it fails with `NotImplementedError: .*mystery"},
      {"function": _noisy_spectrum, "reason": "it has no generator"},
    ],
    fallback=(False, True),
  )
  def test_it_is_neither_advised_nor_taken_where_it_is_wrong(self, function, reason, fallback):
    with smalti.enabled("tpu-v5e", fallback=fallback):
      with self.assertRaisesRegex(smalti.UnsupportedError, reason) as raised:
        in_kernel(function)(self.x)
    self.assertNotIn("fallback", str(raised.exception))

  def test_kernel_with_semaphores(self):
    def kernel(x_ref, o_ref, buffer, copied, ready):
      pltpu.async_copy(x_ref, buffer, copied).wait()
      pl.semaphore_signal(ready)
      pl.semaphore_wait(ready)
      o_ref[...] = _spectrum(buffer[...])

    semaphores = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
    self.assert_falls_back(
      pl.pallas_call(
        kernel,
        out_shape=self.x,
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM(self.x.shape, self.x.dtype), *semaphores],
      )
    )

  def test_kernel_on_a_mesh_of_cores(self):
    def kernel(x_ref, o_ref, buffer):
      pltpu.sync_copy(x_ref, buffer)
      buffer[...] = _spectrum(buffer[...])
      pltpu.sync_copy(buffer, o_ref)

    self.assert_falls_back(
      pl.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(self.x.shape, self.x.dtype),
        mesh=releases.tensor_core_mesh("core", num_cores=1),
        scratch_types=[pltpu.VMEM(self.x.shape, self.x.dtype)],
      )
    )


if __name__ == "__main__":
  absltest.main()
