"""`smalti check`, and what `smalti explain` shares with it."""

import argparse
import os
import pathlib
from typing import TYPE_CHECKING

import smalti
from smalti.cli import output, script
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
  output.add_arguments(parser, _FORMATS)
  parser.add_argument("--strict", action="store_true", help="fail on warnings too")
  parser.add_argument("--no-libtpu", action="store_true", help="do not ask the TPU's own compiler")
  parser.epilog = _EPILOG.format(command=parser.prog.split()[-1])


def run(options: argparse.Namespace, explain: bool = False) -> int:
  script.prepare(options)
  if options.chip == chips.HOST:
    options.parser.error(f"a check needs a chip: one of {', '.join(chips.CHIPS)}")
  destination = output.Destination(options, _FORMATS)
  form = destination.form
  if options.no_libtpu:
    os.environ["SMALTI_LIBTPU"] = "0"
  root = pathlib.Path.cwd().resolve()
  with destination.kept_clean():
    status, report = _run_and_check(options, explains=explain or form in ("json", "html"))

  from smalti.pallas.report import check_sarif, check_text

  if form == "text":
    content = check_text.render(report, explain=explain, colour=destination.has_colour)
  elif form == "sarif":
    content = check_sarif.render(report, root)
  else:
    content = report.to_json() if form == "json" else report.to_html()
  destination.write(content, check_text.summary(report))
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
