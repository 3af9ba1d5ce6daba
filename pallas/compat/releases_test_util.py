"""For tests that run under every supported release of JAX."""

import contextlib
import inspect
import re
import unittest

import jax
from jax.experimental.pallas import tpu as pltpu

from smalti.pallas.compat import jax_version, probe

_MODULES = {
  "jax": "jax",
  "lax": "jax.lax",
  "pl": "jax.experimental.pallas",
  "plgpu": "jax.experimental.pallas.mosaic_gpu",
  "plsc": "jax.experimental.pallas.tpu_sc",
  "pltpu": "jax.experimental.pallas.tpu",
  "pltriton": "jax.experimental.pallas.triton",
}


def find(name):
  """What `lax.fma`, `pltriton` or `a.module:name` stands for; None if this release lacks it."""
  alias, _, path = name.partition(".")
  return probe.find(name if ":" in name else f"{_MODULES[alias]}:{path}")


def has(*features):
  """A feature is a name for `find`, or a keyword of one, as in `jax.new_ref(pin)`."""
  for feature in features:
    name, _, keyword = feature.removesuffix(")").partition("(")
    found = find(name)
    if found is None or (keyword and keyword not in inspect.signature(found).parameters):
      return False
  return True


def needs(*features):
  """Skips a test or a class where JAX lacks a feature. Put it below a `parameterized` decorator."""

  def decorate(test):
    if not isinstance(test, type):
      return unittest.skipUnless(has(*features), f"this JAX lacks {' or '.join(features)}")(test)
    if not has(*features):
      # Each case must start, or Python 3.12.1 fails a file of such classes for running nothing.
      test.setUp = lambda _: require(*features)
    return test

  return decorate


def require(*features):
  """As `needs`, from inside a test."""
  if not has(*features):
    raise unittest.SkipTest(f"this JAX lacks {' or '.join(features)}")


def skip_if_jax_has_fault(is_present, fault):
  """Skips a test whose reference is JAX's own result. The newest release is never excused."""
  if is_present and not _is_newest():
    raise unittest.SkipTest(f"in this JAX, {fault}")


def _is_newest():
  return jax.__version__ == jax_version.TESTED[-1]


@contextlib.contextmanager
def skip_if_jax_raises(pattern):
  """For what an older JAX lacks and no name shows. The newest release is never excused."""
  try:
    yield
  except Exception as error:
    if _is_newest() or not re.search(pattern, str(error)):
      raise
    raise unittest.SkipTest(f"this JAX raises {pattern!r}") from None


def function(name):
  """The function of that name, for a table of cases. If JAX lacks it, a call skips the test."""
  return find(name) or (lambda *_, **__: require(name))


class Module:
  """Stands for a module that JAX may lack. Each of its names is then as `function` gives it."""

  def __init__(self, alias):
    self._alias = alias

  def __getattr__(self, name):
    return function(f"{self._alias}.{name}")


def tensor_core_mesh(axis_name, num_cores=None):
  options = {} if num_cores is None else {"num_cores": num_cores}
  if has("pltpu.TensorCoreMesh"):
    return pltpu.TensorCoreMesh(axis_name=axis_name, **options)
  return pltpu.create_tensorcore_mesh(axis_name, **options)
