"""The operations of `plgpu` that most tests need, as the newest JAX has them, under any release."""

import functools
import inspect
import unittest

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu


def _store(ref, value, optimized=True):
  ref[...] = value


def _arrive_and_wait(barrier):
  plgpu.barrier_arrive(barrier)
  plgpu.barrier_wait(barrier)


def require_closed_over_refs():
  """Skips the test where `plgpu.kernel` cannot trace a body that closes over a ref."""

  def f():
    ref = jax.new_ref(0)
    plgpu.kernel(lambda: _store(ref, 1), out_type=())()

  try:
    jax.jit(f).trace()
  except ValueError as error:
    raise unittest.SkipTest("this JAX cannot trace a kernel that closes over a ref") from error


_index = inspect.signature(plgpu.load).parameters.get("idx")
_needs_index = _index is not None and _index.default is _index.empty

load = functools.partial(plgpu.load, idx=()) if _needs_index else plgpu.load
store = getattr(plgpu, "store", _store)
barrier_arrive_and_wait = getattr(plgpu, "barrier_arrive_and_wait", _arrive_and_wait)
