"""What the GPU frontend tells the passes and tools, and that it knows JAX's whole language."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from smalti.mosaic.passes import schedule_grid
from smalti.pallas.compat import backends, rule_tables
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.pallas.frontend import all_rules, lowering, mesh_call
from smalti.pallas.frontend.gpu import launch  # noqa: F401
from smalti.pallas.frontend.semantics import Semantics
from smalti.pallas.integration import hook  # noqa: F401

X = jax.ShapeDtypeStruct((8, 128), np.float32)


def lowered(body, **options):
  call = (
    jax.make_jaxpr(plgpu.kernel(body, out_type=X, **options))(X).eqns[0].params["call"].eqns[-1]
  )
  in_avals, out_avals = ([v.aval for v in side] for side in (call.invars, call.outvars))
  return mesh_call.lower(
    in_avals, out_avals, call.params, Semantics.of_call(call.params, None)
  ).kernel


class LaunchTest(parameterized.TestCase):
  def test_every_primitive_that_jax_lowers_has_a_rule(self):
    all_rules.load()
    theirs = rule_tables.primitives_of(backends.Backend.MOSAIC_GPU)
    missing = theirs - {*lowering.RULES["gpu"], *lowering.RULES[lowering.COMMON]}
    # Only JAX's own lowering makes these.
    self.assertContainsSubset(missing, {"wgmma", "_copysign", "jaxpr_call"})

  @parameterized.parameters((any_gpu.store, True), (plgpu.atomic_add, False))
  @releases.needs("plgpu.store")
  def test_blocks_are_spread_unless_they_read_what_they_write(self, write, spread):
    def body(x, out):
      write(out.at[x[lax.axis_index("x"), 0].astype(np.int32)], x[0])

    kernel = lowered(body, grid=(8,), grid_names=("x",))
    schedule_grid.run(kernel)
    self.assertEqual(kernel.body.ops[-1].independent, (spread,))

  def test_has_the_name_and_line_of_its_authors_function(self):
    def body(x, out, scale):
      out[...] = x[...] * scale

    kernel = lowered(functools.partial(body, scale=2))
    self.assertEqual((kernel.name, kernel.loc.line), ("body", body.__code__.co_firstlineno))


if __name__ == "__main__":
  absltest.main()
