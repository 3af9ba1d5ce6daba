"""A bad spec or argument gets an error that names it."""

import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.sharding import NamedSharding

from smalti.xla_spmd import api
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.partition_test_util import ramp

X = P("x")


class ErrorTest(parameterized.TestCase):
  @parameterized.parameters(
    (P("z"), ValueError, "unknown axis 'z'"),
    (P("x", "x"), ValueError, "repeats the axis 'x'"),
    (P(("x", "x")), ValueError, "repeats the axis 'x'"),
    (P(None, None, "x"), ValueError, "3 entries, but the array has rank 2"),
    ("x", TypeError, "must be a PartitionSpec"),
  )
  def test_a_bad_spec_names_its_array(self, spec, error, message):
    def fn(x, params):
      return {"y": x @ params["w"]}

    args, mesh = (ramp(4, 4), {"w": ramp(4, 4)}), devices.mesh(2)
    with self.assertRaisesRegex(error, rf"argument params\['w'\] \(args\[1\]\['w'\]\).*{message}"):
      api.Partitioned(fn, mesh=mesh, in_specs=(X, {"w": spec}))(*args)
    with self.assertRaisesRegex(error, rf"out_specs for result\['y'\].*{message}"):
      api.Partitioned(fn, mesh=mesh, in_specs=X, out_specs={"y": spec})(*args)

  def test_specs_that_are_no_prefix(self):
    with self.assertRaisesRegex(ValueError, "in_specs must be a pytree prefix"):
      api.Partitioned(jnp.add, mesh=devices.mesh(2), in_specs=(X,))(ramp(2), ramp(2))

  def test_an_argument_that_is_no_array(self):
    with self.assertRaisesRegex(TypeError, "argument name .* is not an array"):
      api.Partitioned(lambda name: 1, mesh=devices.mesh(2), in_specs=P())("text")

  def test_a_constraint_on_another_mesh(self):
    other = NamedSharding(devices.mesh(2, 2), P("y"))
    fn = lambda x: lax.with_sharding_constraint(x, other)
    with self.assertRaisesRegex(ValueError, r"specs_test.py:\d+: .* axis 'y'"):
      api.Partitioned(fn, mesh=devices.mesh(4), in_specs=X)(ramp(8))


if __name__ == "__main__":
  absltest.main()
