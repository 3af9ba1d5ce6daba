"""Runs as each Python test starts, to give it a compile cache of its own."""

import os

if "TEST_TMPDIR" in os.environ:
  os.environ.setdefault("SMALTI_CACHE_DIR", os.path.join(os.environ["TEST_TMPDIR"], "cache"))
