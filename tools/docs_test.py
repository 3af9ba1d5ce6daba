"""Runs the manual's code samples, and follows its links.

A page's `python` blocks run in order as one script. A block fenced as `python fragment` does not.
"""

import os
import pathlib
import re
import subprocess
import sys
import tempfile

from absl.testing import absltest, parameterized

from smalti.mosaic.cpu import pipeline
from smalti.mosaic.cpu.llvm import target

_ROOT = pathlib.Path(__file__).parents[1]
_PAGES = {
  str(page.relative_to(_ROOT)): page.read_text(encoding="utf-8")
  for page in (_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md")))
}
_SAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


def _anchors(text):
  headings = re.findall(r"^#+ (.*)", text, re.M)
  return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


class DocsTest(parameterized.TestCase):
  @parameterized.parameters(name for name, text in _PAGES.items() if _SAMPLE.search(text))
  def test_samples_run(self, name):
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    (folder / "demo.py").write_text("\n".join(_SAMPLE.findall(_PAGES[name])), encoding="utf-8")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
      [sys.executable, "demo.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    self.assertEqual(done.returncode, 0, done.stderr)

  def test_links_lead_somewhere(self):
    for name, text in _PAGES.items():
      prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.S)
      for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = os.path.normpath(pathlib.Path(name).parent / file) if file else name
        with self.subTest(page=name, link=file, anchor=anchor):
          self.assertTrue((_ROOT / linked).exists())
          if anchor:
            self.assertIn(anchor, _anchors(_PAGES[linked]))

  def test_the_architecture_lists_every_pass(self):
    table = _PAGES["docs/architecture.md"].split("### The passes")[1].split("###")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| ([^|]*) \|", table, re.M)))
    passes = dict(pipeline.passes(target.AVX2, sanitized=True))
    self.assertCountEqual(listed, passes)

  def test_the_readme_lists_every_page(self):
    pages = _PAGES.keys() - {"README.md"}
    self.assertEmpty([name for name in pages if name not in _PAGES["README.md"]])


if __name__ == "__main__":
  absltest.main()
