"""What Ctrl-C does to a program that is inside a kernel."""

import contextlib
import os
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import pallas as pl

from smalti.tests import harness

jax.config.update("jax_num_cpu_devices", 2)

_ENDS, _ENDLESS = np.ones(2, np.int32), np.int32([1, 0])


def _count(step, limit=5):
  """Counts to `limit` by each element of `step`."""

  def kernel(step_ref, o_ref):
    step = step_ref[0]
    o_ref[0] = lax.while_loop(lambda n: n < limit, lambda n: n + step, 0)

  one = pl.BlockSpec((1,), lambda i: i)
  shape = jax.ShapeDtypeStruct(step.shape, step.dtype)
  return pl.pallas_call(kernel, shape, grid=len(step), in_specs=[one], out_specs=one)(step)


def _short_kernels(step):
  return lax.while_loop(
    lambda n: n.min() < 5, lambda n: n + step * _count(n + 1, 1).clip(0, 1), 0 * step
  )


def _on_two_devices(f):
  mesh = jax.sharding.Mesh(jax.devices(), ("x",))
  g = lambda step: lax.pmax(f(step), "x")
  return jax.shard_map(g, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)


def _dispatched_to_a_thread(step):
  """JAX runs a program on the caller's thread only if it looks cheap."""
  x = jnp.zeros((64, 64)) + step[0]
  return _count(step * (x @ x)[0, 0].astype(step.dtype) // 64)


@contextlib.contextmanager
def _ctrl_c(handler=signal.default_int_handler):
  previous = signal.signal(signal.SIGINT, handler)
  press = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
  press.start()
  try:
    yield
  finally:
    press.cancel()
    signal.signal(signal.SIGINT, previous)


_PROGRAMS = {
  "kernel": _count,
  "another_thread": _dispatched_to_a_thread,
  "loop_of_short_kernels": _short_kernels,
  "two_devices": _on_two_devices(_count),
  "loop_on_two_devices": _on_two_devices(_short_kernels),
}


class InterruptTest(harness.TpuTestCase):
  @parameterized.product(name=[*_PROGRAMS], wait=(jax.block_until_ready, np.asarray))
  def test_keyboard_interrupt_at_the_call(self, name, wait):
    f = jax.jit(_PROGRAMS[name])
    np.testing.assert_array_equal(f(_ENDS), 5)
    with self.assertRaises(KeyboardInterrupt), _ctrl_c():
      try:
        wait(f(_ENDLESS))
      except (ValueError, jax.errors.JaxRuntimeError):
        if hasattr(sys, "monitoring"):
          self.fail("The kernel's error came before the KeyboardInterrupt.")
        time.sleep(1)
    np.testing.assert_array_equal(f(_ENDS), 5)

  @parameterized.named_parameters(
    ("kernel", lambda f: f),
    ("two_devices", _on_two_devices),
  )
  def test_own_handler_keeps_the_step(self, place):
    f, pressed = jax.jit(place(lambda step: _count(step, 5_000_000))), []
    f(_ENDS).block_until_ready()
    with _ctrl_c(lambda *_: pressed.append(True)):
      while not pressed:
        np.testing.assert_array_equal(f(_ENDS), 5_000_000)
    self.assertLen(pressed, 1)

  @parameterized.parameters(*_PROGRAMS)
  @absltest.skipUnless(hasattr(sys, "monitoring"), "needs Python 3.12")
  def test_own_handler_that_raises(self, name):
    f = jax.jit(_PROGRAMS[name])
    f(_ENDS).block_until_ready()
    with self.assertRaises(SystemExit), _ctrl_c(lambda *_: sys.exit()):
      f(_ENDLESS).block_until_ready()
    np.testing.assert_array_equal(f(_ENDS), 5)


if __name__ == "__main__":
  absltest.main()
