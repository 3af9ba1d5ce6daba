"""A parameter of a call or of a ref's transform is never ignored because it is not known."""

import dataclasses

import jax
import numpy as np
from absl.testing import absltest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import indexing
from smalti.pallas.frontend import avals, parameters
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, check, ramp

X = ramp(8, 128)


def _copy(x_ref, o_ref):
  o_ref[...] = x_ref[...]


@dataclasses.dataclass(frozen=True)
class _NewerParams(pltpu.CompilerParams):
  saturate: bool = False


@harness.virtual_only
class ParametersTest(harness.TpuTestCase):
  def assertRefused(self, pattern):
    return self.assertRaisesRegex(smalti.UnsupportedError, f"`_copy` at {__file__}:.*{pattern}")

  def test_a_new_compiler_parameter_must_have_its_default(self):
    check(_copy, [X], X, compiler_params=_NewerParams())
    with self.assertRefused("parameter `_NewerParams.saturate`"):
      check(_copy, [X], X, compiler_params=_NewerParams(saturate=True))

  def test_a_new_parameter_of_the_call(self):
    (eqn,) = jax.make_jaxpr(pl.pallas_call(_copy, X))(X).eqns
    assert_equal(eqn.primitive.bind(X, **eqn.params), [X])
    with self.assertRefused("parameter `saturate`"):
      eqn.primitive.bind(X, **eqn.params, saturate=True)

  def test_a_recorder_of_grid_points_cannot_be_called(self):
    interpret = pltpu.InterpretParams(grid_point_recorder=lambda token, *_: token)
    with self.assertRefused("`grid_point_recorder`"):
      check(_copy, [X], X, interpret=interpret)

  def test_a_field_with_no_default_must_be_known(self):
    transform = indexing.BitcastTransform(np.dtype(np.int32))
    parameters.require_known_fields(transform, "dtype")
    with self.assertRaisesRegex(avals.Unsupported, "`BitcastTransform.dtype`"):
      parameters.require_known_fields(transform, "shape")


if __name__ == "__main__":
  absltest.main()
