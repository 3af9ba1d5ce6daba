"""Holds the rule tables to JAX's, and the documented table to the rule tables."""

import pathlib

from absl.testing import absltest

from smalti.pallas.compat import releases_test_util as releases
from smalti.pallas.frontend import lowering
from smalti.tools import primitive_table


class PrimitiveTableTest(absltest.TestCase):
  def test_each_rule_of_jax_is_supported_or_excused(self):
    backends = primitive_table.jax_rules()
    self.assertContainsSubset({"dot_general", "dma_start", "einshape_lo"}, backends["tpu"])
    self.assertContainsSubset({"sc_gather", "scan_count", "parallel_loop"}, backends["sparsecore"])
    if releases.has("pltriton"):
      self.assertContainsSubset({"dot_general", "atomic_rmw"}, backends["triton"])
    missing = set().union(*backends.values()) - lowering.RULES[lowering.COMMON].keys()
    self.assertSameElements(missing, primitive_table.UNSUPPORTED)

  def test_the_page_is_current(self):
    written = (pathlib.Path(__file__).parent.parent / primitive_table.PAGE).read_text()
    self.assertEqual(written, primitive_table.page(), "Run ./bazelw run //tools:primitive_table")


if __name__ == "__main__":
  absltest.main()
