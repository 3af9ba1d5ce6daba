"""Tests that cached code is not reused once the compiler has changed."""

import pathlib
import tempfile
from unittest import mock

from absl.testing import absltest, parameterized

from smalti import mosaic
from smalti.pallas.integration import compiler


class CompilerDigestTest(parameterized.TestCase):
  @parameterized.parameters(("fuse.py", True), ("_layout.so", True), ("fuse_test.py", False))
  def test_an_edit_that_keeps_the_size(self, name, counts):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    self.enter_context(mock.patch.object(mosaic, "__path__", [folder]))
    digests = []
    for content in "old", "new":
      pathlib.Path(folder, name).write_text(content)
      digests.append(compiler._compiler_digest.__wrapped__())
    self.assertEqual(digests[0] != digests[1], counts)


if __name__ == "__main__":
  absltest.main()
