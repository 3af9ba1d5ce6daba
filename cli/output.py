"""Where a command's report goes, and in what form."""

import argparse
import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence


def add_arguments(parser: argparse.ArgumentParser, formats: Sequence[str]) -> None:
  parser.add_argument(
    "--format", choices=formats, help="the report's form (default: by FILE's suffix, or text)"
  )
  parser.add_argument(
    "--json", dest="format", action="store_const", const="json", help="short for --format json"
  )
  parser.add_argument("-o", "--output", metavar="FILE", type=pathlib.Path, help="write it to FILE")


class Destination:
  """Made before the script runs, since that may change directory."""

  def __init__(self, options: argparse.Namespace, formats: Sequence[str]) -> None:
    self._name, self._file = options.output, options.output and options.output.absolute()
    if self._file and not _is_writable(self._file):
      options.parser.error(f"cannot write to {options.output}")
    suffix = self._file.suffix[1:].lower() if self._file else ""
    self.form: str = options.format or (suffix if suffix in formats else "text")

  @property
  def has_colour(self) -> bool:
    is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return not self._file and sys.stdout.isatty() and is_wanted

  def kept_clean(self) -> contextlib.AbstractContextManager[None]:
    """Keeps what the script prints out of a report that a program is to read."""
    is_shared = self.form != "text" and not self._file
    return _stdout_to_stderr() if is_shared else contextlib.nullcontext()

  def write(self, content: str, summary: str) -> None:
    if self._file:
      self._file.write_text(content + "\n", encoding="utf-8")
      content = f"{summary}; the report is in {self._name}"
    print(content)


def _is_writable(file: pathlib.Path) -> bool:
  if file.exists():
    return not file.is_dir() and os.access(file, os.W_OK)
  return file.parent.is_dir() and os.access(file.parent, os.W_OK)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
  """By descriptor, since compiled kernels and subprocesses print too."""
  sys.stdout.flush()
  saved = os.dup(1)
  os.dup2(2, 1)
  try:
    yield
  finally:
    sys.stdout.flush()
    os.dup2(saved, 1)
    os.close(saved)
