"""Which releases of JAX run, which with a warning, and which are refused."""

import warnings
from unittest import mock

import jax
import jaxlib
from absl.testing import absltest, parameterized

import smalti
from smalti.pallas.compat import jax_version
from smalti.pallas.integration import settings

OLDEST, NEWEST = jax_version.TESTED[0], jax_version.TESTED[-1]
MAJOR, MINOR, PATCH = map(int, NEWEST.split(".")[:3])


class VersionTest(parameterized.TestCase):
  def warnings_under(self, version, packages=(jax, jaxlib)):
    """Those of switching Smalti on twice."""
    for package in packages:
      self.enter_context(mock.patch.object(package, "__version__", version))
    with warnings.catch_warnings(record=True) as caught:
      warnings.simplefilter("always")
      for _ in range(2):
        with smalti.enabled():
          self.assertIsNotNone(settings.current())
    return [str(warning.message) for warning in caught]

  def test_this_one_is_tested(self):
    self.assertIn(jax.__version__, jax_version.TESTED)

  @parameterized.parameters(*jax_version.TESTED, f"{NEWEST}+local.1")
  def test_a_tested_release_runs_silently(self, version):
    self.assertEmpty(self.warnings_under(version))

  @parameterized.parameters(
    f"{MAJOR}.{MINOR}.{PATCH + 1}",
    f"{MAJOR}.{MINOR}.{PATCH + 10}.dev20270101",
    f"{NEWEST}.1",
    f"{MAJOR}.{MINOR - 1}.9",
  )
  def test_an_untested_patch_release_warns_once(self, version):
    (warning,) = self.warnings_under(version)
    self.assertIn(f"not been tested with jax {version}", warning)

  @parameterized.product(
    version=["0.10.1", "0.9.2", "0.4.38", f"{MAJOR}.{MINOR + 1}.0rc1", f"{MAJOR + 1}.0.0"],
    package=[jax, jaxlib],
  )
  def test_another_series_is_refused(self, version, package):
    message = f"from {OLDEST} .*but {package.__name__} {version} is.*pip install"
    with self.assertRaisesRegex(RuntimeError, message):
      self.warnings_under(version, [package])
    self.assertIsNone(settings.current())


if __name__ == "__main__":
  absltest.main()
