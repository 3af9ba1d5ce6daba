"""Tells someone who waits at a terminal what they are waiting for."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 3.0


@contextlib.contextmanager
def announced_if_slow(activity: str) -> Iterator[None]:
  stream = sys.stderr
  if stream is None or not stream.isatty():
    yield
    return
  timer = threading.Timer(_PATIENCE_SECONDS, lambda: print(f"smalti: {activity}", file=stream))
  timer.start()
  try:
    yield
  finally:
    timer.cancel()
