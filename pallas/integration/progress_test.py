"""Tests that only slow work is announced, and only on a terminal."""

import contextlib
import io
import threading
from unittest import mock

from absl.testing import absltest, parameterized

from smalti.pallas.integration import progress


class ProgressTest(parameterized.TestCase):
  @parameterized.parameters((True, 0, "smalti: working\n"), (True, 3600, ""), (False, 0, ""))
  def test_announcement(self, terminal, patience, want):
    def join_timers():
      for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
          thread.join()

    stream = io.StringIO()
    stream.isatty = lambda: terminal
    with (
      contextlib.redirect_stderr(stream),
      mock.patch.object(progress, "_PATIENCE_SECONDS", patience),
    ):
      with progress.announced_if_slow("working"):
        if not patience:
          join_timers()
      join_timers()
    self.assertEqual(stream.getvalue(), want)


if __name__ == "__main__":
  absltest.main()
