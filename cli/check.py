"""`smalti check`, and what `smalti explain` shares with it."""

import argparse
import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

import smalti
from smalti.cli import script
from smalti.pallas import chips

if TYPE_CHECKING:
  from smalti.pallas.report.check_report import Report

_DEFAULT_CHIP = "tpu-v5e"
_FORMATS = ("text", "json", "html", "sarif")
_EPILOG = """\
The script runs, on a virtual chip. While the report is no text and on standard output, what the
script prints goes to standard error.

examples:
  smalti {command} --chip tpu-v6e train.py --steps 1
  smalti {command} --chip h100 -o report.html -m pytest tests/

exit status:
  0  the chip would take every kernel
  1  it would refuse one; with --strict, also on a warning or if no kernel was called
  2  the command line is wrong
  3  no kernel is at fault, but the script failed, so it may have more"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
  script.add_arguments(parser, default_chip=f"the script's own, or {_DEFAULT_CHIP}")
  parser.add_argument(
    "--format", choices=_FORMATS, help="the report's form (default: by FILE's suffix, or text)"
  )
  parser.add_argument(
    "--json", dest="format", action="store_const", const="json", help="short for --format json"
  )
  parser.add_argument("-o", "--output", metavar="FILE", type=pathlib.Path, help="write it to FILE")
  parser.add_argument("--strict", action="store_true", help="fail on warnings too")
  parser.add_argument("--no-libtpu", action="store_true", help="do not ask the TPU's own compiler")
  parser.epilog = _EPILOG.format(command=parser.prog.split()[-1])


def run(options: argparse.Namespace, explain: bool = False) -> int:
  script.prepare(options)
  if options.chip == chips.HOST:
    options.parser.error(f"a check needs a chip: one of {', '.join(chips.CHIPS)}")
  output = options.output and options.output.absolute()  # The script may change directory.
  if output and not _is_writable(output):
    options.parser.error(f"cannot write to {options.output}")
  suffix = output.suffix[1:].lower() if output else ""
  form = options.format or (suffix if suffix in _FORMATS else "text")
  if options.no_libtpu:
    os.environ["SMALTI_LIBTPU"] = "0"
  root = pathlib.Path.cwd().resolve()
  with _stdout_to_stderr() if form != "text" and not output else contextlib.nullcontext():
    status, report = _run_and_check(options, explains=explain or form in ("json", "html"))

  from smalti.pallas.report import check_sarif, check_text

  if form == "text":
    content = check_text.render(
      report, explain=explain, colour=not output and _has_colour(sys.stdout)
    )
  elif form == "sarif":
    content = check_sarif.render(report, root)
  else:
    content = report.to_json() if form == "json" else report.to_html()
  if output:
    output.write_text(content + "\n", encoding="utf-8")
    content = f"{check_text.summary(report)}; the report is in {options.output}"
  print(content)
  if not report.ok or (options.strict and (report.diagnostics or not report.kernels)):
    return 1
  return 3 if status else 0


def _run_and_check(options: argparse.Namespace, *, explains: bool) -> tuple[int, "Report"]:
  try:
    smalti.enable(options.chip or _DEFAULT_CHIP, fallback=True)
  except (ValueError, RuntimeError) as error:
    options.parser.error(str(error))

  # Only now is JAX's version known to be right.
  from smalti.pallas.integration import recording
  from smalti.pallas.report.check_report import Report

  request = recording.Request(options.chip or _DEFAULT_CHIP, bool(options.chip), explains)
  with recording.of_all_processes(request) as kernels:
    status = script.execute(options)
  named = ", ".join(dict.fromkeys(kernel.chip for kernel in kernels)) or request.chip
  return status, Report(named, kernels, [d for kernel in kernels for d in kernel.diagnostics])


def _is_writable(file: pathlib.Path) -> bool:
  if file.exists():
    return not file.is_dir() and os.access(file, os.W_OK)
  return file.parent.is_dir() and os.access(file.parent, os.W_OK)


def _has_colour(stream: TextIO) -> bool:
  return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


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
