"""A name that a release of JAX lacks costs what needs it, and nothing else."""

import sys
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest
from jax.experimental import pallas as pl

import smalti
from smalti.pallas.compat import probe


class ProbeTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    probe.find.cache_clear()
    self.addCleanup(probe.find.cache_clear)

  def test_the_first_name_that_exists_is_taken(self):
    names = "jax.gone.too:jit", "jax:gone.too", "jax:lax.add", "jax:jit"
    self.assertIs(probe.find(*names), jax.lax.add)
    self.assertIsNone(probe.find(*names[:2]))

  def test_a_module_that_cannot_load_is_not_taken_for_absent(self):
    folder = self.create_tempdir()
    folder.create_file("needs_another.py", "import not_installed_anywhere")
    with mock.patch.object(sys, "path", [folder.full_path, *sys.path]):
      self.assertRaisesRegex(ImportError, "not_installed", probe.find, "needs_another:name")

  def test_nothing_is_an_instance_of_an_absent_class(self):
    self.assertIs(probe.class_("jax:Gone", "jax:Device"), jax.Device)
    self.assertNotIsInstance(None, probe.class_("jax:Gone"))

  def test_an_absent_function_costs_one_primitive(self):
    def run(function):
      def kernel(x_ref, o_ref):
        o_ref[...] = function(x_ref[...])

      return pl.pallas_call(kernel, jax.ShapeDtypeStruct((4,), np.float32))(np.zeros(4, np.float32))

    special = sys.modules["jax._src.lax.special"]
    with mock.patch.object(special, "bessel_i0e_impl", None), smalti.enabled():
      message = f"`bessel_i0e`.*probe_test.py.*bessel_i0e_impl.*JAX {jax.__version__} does not"
      self.assertRaisesRegex(smalti.UnsupportedError, message, run, jax.lax.bessel_i0e)
      np.testing.assert_array_equal(run(jax.lax.exp), np.ones(4))


if __name__ == "__main__":
  absltest.main()
