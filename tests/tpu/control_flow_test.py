"""Branches and loops."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.tests import harness
from smalti.tests.kernels import assert_equal, assert_matches_xla, check, like, ramp, sample


def _fibonacci(n, x):
  return lax.fori_loop(0, n, lambda _, pair: (pair[1], pair[0] + pair[1]), (x, x + 1))[0]


def _steps_to_one(n, x):
  step = lambda c: (jnp.where(c[0] % 2 == 0, c[0] // 2, 3 * c[0] + 1), c[1] + x)
  return lax.while_loop(lambda c: c[0] > 1, step, (n, x))[1]


def _triangle(n, x):
  row = lambda i, total: lax.fori_loop(i, n, lambda j, total: total + x * (j - i), total)
  return lax.fori_loop(0, 5, row, x)


def _counters(n, x):
  step = lambda _, c: (c[0] + 3, c[1] + c[0], c[2] + c[1] * x)
  first, second, total = lax.fori_loop(0, 4, step, (n, 0, x))
  return total + first - second


# Each takes an integer that is not known statically, and an array.
_FUNCTIONS = {
  "cond": lambda n, x: lax.cond(n > 2, lambda: x + 1, lambda: x.T),
  "cond_of_scalars": lambda n, x: x * lax.cond(n > 2, lambda: n + 1, lambda: -n),
  "switch_clamps": lambda n, x: lax.switch(n, [lambda k=k: x * k for k in range(2, 7)]),
  "carries_change_places": _fibonacci,
  "carry_is_transposed": lambda n, x: lax.fori_loop(0, n, lambda i, c: c.T + x, x),
  "carry_is_an_operand_of_a_dot": lambda n, x: lax.fori_loop(0, n, lambda i, c: (c @ x + c) % 3, x),
  "while": _steps_to_one,
  "nested": _triangle,
  "counters": _counters,
  "unrolled": lambda n, x: lax.fori_loop(2, 5, lambda i, c: c * 2 + i * n, x, unroll=True),
  "jit": lambda n, x: jax.jit(jnp.add)(x, n),
}


class ControlFlowTest(harness.TpuTestCase):
  @parameterized.named_parameters(_FUNCTIONS.items())
  def test_matches_jax(self, function):
    def kernel(n_ref, x_ref, o_ref):
      o_ref[...] = function(n_ref[0], x_ref[...])

    x, specs = sample((128, 128)), [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    call, plain = jax.jit(pl.pallas_call(kernel, like(x), in_specs=specs)), jax.jit(function)
    for n in np.int32([-1, 0, 1, 3, 6]):
      assert_equal(call(n[None], x), plain(n, x))

  def test_when(self):
    def kernel(o_ref):
      o_ref[...] = jnp.zeros_like(o_ref)

      @pl.when(pl.program_id(0) > 0)
      def _():
        o_ref[...] += 1

        @pl.when(pl.program_id(0) % 2 == 0)
        def _():
          o_ref[...] += 10

    want = np.int32([0, 1, 11, 1]).repeat(1024).reshape(32, 128)
    check(kernel, [], want, grid=(4,), out_specs=pl.BlockSpec((8, 128), lambda i: (i, 0)))

  def test_a_loop_with_a_step_walks_a_ref(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]

      @pl.loop(8, 32, step=8)
      def _(row):
        o_ref[pl.ds(row, 8)] += o_ref[pl.ds(row - 8, 8)]

    x = ramp(32, 128)
    check(kernel, [x], x.reshape(4, 8, 128).cumsum(0).reshape(32, 128))

  def test_a_while_loop_tests_a_ref(self):
    def kernel(o_ref):
      def body(count):
        o_ref[0] *= 3
        return count + 1

      o_ref[0] = 1
      o_ref[1] = lax.while_loop(lambda _: o_ref[0] < 100, body, 0)

    check(kernel, [], np.int32([243, 5]), out_specs=pl.BlockSpec(memory_space=pltpu.SMEM))

  @parameterized.parameters(False, True)
  @harness.virtual_only
  def test_scan_stacks_its_outputs(self, reverse):
    step = lambda total, row: (total + row, total * row)
    assert_matches_xla(lambda x: lax.scan(step, x[0], x, reverse=reverse)[1], sample((5, 19)))

  @harness.virtual_only
  def test_each_element_of_a_vmapped_while_loop_stops_in_its_own_time(self):
    assert_matches_xla(jax.vmap(_steps_to_one), np.int32([1, 6, 7, 2]), ramp(4, 9))


if __name__ == "__main__":
  absltest.main()
