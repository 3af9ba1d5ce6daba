"""Every file that names the supported releases of JAX names the same ones."""

import os
import pathlib
import re
import runpy
import tomllib

from absl.testing import absltest

from smalti.pallas.compat import patches
from smalti.pallas.compat.jax_version import TESTED

ROOT = pathlib.Path(os.path.abspath(__file__)).parents[1]


class ReleasesTest(absltest.TestCase):
  def test_they_are_three_series(self):
    self.assertLen({tuple(release.split(".")[:2]) for release in TESTED}, 3)

  def test_bazel_has_a_repository_and_a_config_for_each(self):
    listed = runpy.run_path(str(ROOT / "tools/jax_releases.bzl"))["JAX_RELEASES"]
    self.assertSequenceEqual(listed, TESTED)
    configs = re.findall(r"build:jax-(\S+) --define=jax=\1\n", (ROOT / ".bazelrc").read_text())
    self.assertSequenceEqual(configs, TESTED)

  def test_each_has_a_lock_of_jax_and_jaxlib(self):
    locks = {
      path.stem.removeprefix("jax-"): re.findall(r"^(\S+==\S+)", path.read_text(), re.M)
      for path in ROOT.glob("tools/requirements/jax-*.txt")
    }
    self.assertEqual(locks, {v: [f"jax=={v}", f"jaxlib=={v}"] for v in TESTED})

  def test_the_package_takes_them_all_and_is_built_against_the_oldest(self):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    major, minor = TESTED[-1].split(".")[:2]
    bounds = f">={TESTED[0]},<{major}.{int(minor) + 1}"
    self.assertContainsSubset(
      [f"jax{bounds}", f"jaxlib{bounds}"], project["project"]["dependencies"]
    )
    self.assertIn(f"jaxlib=={TESTED[0]}", project["build-system"]["requires"])

  def test_the_manual_lists_them_and_every_patch(self):
    page = (ROOT / "docs/jax.md").read_text()
    self.assertIn(f"| {', '.join(TESTED)} |", page)
    rows = "".join(f"| {patch.target} | {patch.reason} |\n" for patch in patches.TABLE.values())
    self.assertIn(f"|---|---|\n{rows}\n", page, f"The table of patches should be:\n{rows}")


if __name__ == "__main__":
  absltest.main()
