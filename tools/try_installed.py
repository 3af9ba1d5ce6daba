"""Tries the Smalti that is installed: the README's example, and each extension.

Run it with the environment's own Python. It needs nothing else but the README above it.
"""

import importlib
import os
import pathlib
import pkgutil
import re
from collections.abc import Callable
from typing import Any

os.environ.update(SMALTI_CHIP="tpu-v5e", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3")

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

assert jax.default_backend() == "tpu", "the plugin did not start"

import smalti  # noqa: E402

X = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)


def expect(kind: type[Exception], text: str, action: Callable[[], Any]) -> None:
  try:
    jax.block_until_ready(action())
  except kind as error:
    assert text in str(error), error
  else:
    raise AssertionError(f"nothing raised {text!r}")


def readme_example() -> None:
  readme = (pathlib.Path(__file__).parents[1] / "README.md").read_text("utf-8")
  printed: list[Any] = []
  exec(re.findall(r"```python\n(.*?)```", readme, re.S)[0], {"print": printed.append})
  np.testing.assert_allclose(printed, [1], rtol=1e-5)


def modules_import() -> None:
  for module in pkgutil.walk_packages(smalti.__path__, "smalti."):
    if not module.name.endswith("__main__"):
      try:
        importlib.import_module(module.name)
      except ModuleNotFoundError as error:
        assert error.name in ("orbax", "pytest"), error  # These are optional.


def kernels_run() -> None:
  """Fibers, the math library, and an error from the runtime."""

  def swap(x_ref: Any, o_ref: Any, arrived: Any) -> None:
    pl.semaphore_signal(arrived, core_index=1 - jax.lax.axis_index("core"))
    pl.semaphore_wait(arrived)

    @pl.when(jax.lax.axis_index("core") == 0)
    def _() -> None:
      pltpu.sync_copy(x_ref, o_ref)

  make_mesh = vars(pltpu).get("TensorCoreMesh") or vars(pltpu)["create_tensorcore_mesh"]
  mesh = make_mesh(axis_name="core", num_cores=2)
  both = pl.kernel(swap, jax.typeof(X), mesh=mesh, scratch_types=[pltpu.SemaphoreType.REGULAR])
  with smalti.enabled("tpu-v5p"):
    np.testing.assert_array_equal(both(X), X)

  remainder = pl.pallas_call(lambda x, o: o.set(jax.lax.rem(x[...], np.float32(7))), jax.typeof(X))
  np.testing.assert_array_equal(remainder(X), X % 7)

  def stray(at_ref: Any, o_ref: Any) -> None:
    o_ref[at_ref[0]] = 1

  at = np.array([9], np.int32)
  expect(Exception, "out of bounds", lambda: pl.pallas_call(stray, jax.typeof(at))(at))


def tools_work() -> None:
  double = pl.pallas_call(lambda x, o: o.set(2 * x[...]), jax.typeof(X))
  assert smalti.check(double, X).ok
  assert smalti.profile(double, X).seconds > 0
  rows = jax.NamedSharding(jax.make_mesh((3,), ("x",)), jax.P("x"))
  np.testing.assert_array_equal(smalti.device_put(X, rows).sum(0), X.sum(0))


def exceptions_reach_python() -> None:
  """From two extensions, each of which may have a C++ library of its own."""
  from smalti.mosaic.layout import _layout

  rows = jax.NamedSharding(jax.make_mesh((3,), ("x",)), jax.P("x"))
  expect(ValueError, "missing", lambda: smalti.make_array_from_single_device_arrays([7], rows, []))
  expect(
    ValueError, "", lambda: _layout.Layout([_layout.Dim([_layout.Digit(_layout.Axis.LANE, 0)])])
  )


if __name__ == "__main__":
  for step in readme_example, modules_import, kernels_run, tools_work, exceptions_reach_python:
    step()
  print(f"{smalti.__path__[0]} works with jax {jax.__version__}.")
