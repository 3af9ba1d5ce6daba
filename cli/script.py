"""Runs the user's script or module in this process, as `python` would."""

import argparse
import importlib.util
import os
import runpy
import sys
import traceback

from smalti.pallas import chips


def _chip(name: str) -> str:
  try:
    return str(chips.lookup(name) or chips.HOST)
  except ValueError as error:
    raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
  if not text.isdecimal() or int(text) < 1:
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
  return int(text)


def add_arguments(parser: argparse.ArgumentParser, default_chip: str) -> None:
  parser.usage = "%(prog)s [options] (script.py | -m module) [its arguments ...]"
  parser.add_argument(
    "--chip",
    type=_chip,
    default=os.environ.get("SMALTI_CHIP", "").strip() or None,
    help=f"one of {', '.join(chips.CHIPS)} (default: $SMALTI_CHIP, or {default_chip})",
  )
  parser.add_argument("--devices", type=_count, metavar="N", help="how many devices JAX sees")
  parser.add_argument(
    "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
  )
  parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def prepare(options: argparse.Namespace) -> None:
  """Sets `sys.argv` and `sys.path`, before JAX starts. Exits with 2 if there is nothing to run."""
  is_module = options.module is not None
  words = [*(options.module or ()), *options.script]
  if words[:1] == ["--"]:
    del words[0]
  if not words:
    options.parser.error("name a script, or a module after -m")
  sys.argv = words
  sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))
  if is_module and not _may_be_module(words[0]):
    options.parser.error(f"there is no module named {words[0]!r}")
  if not is_module and not os.path.exists(words[0]):
    options.parser.error(f"there is no script {words[0]!r}")
  if options.devices:
    os.environ["JAX_NUM_CPU_DEVICES"] = str(options.devices)


def _may_be_module(name: str) -> bool:
  """Looks only for its package, since looking inside that would run the user's code."""
  package = name.partition(".")[0]
  return package not in ("", "__main__") and importlib.util.find_spec(package) is not None


def execute(options: argparse.Namespace) -> int:
  """Returns the status that `python` would have exited with."""
  try:
    if options.module is None:
      runpy.run_path(sys.argv[0], run_name="__main__")
    else:
      runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
  except SystemExit as stop:
    if stop.code is None or isinstance(stop.code, int):
      return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1
  except Exception as error:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
      entry = entry.tb_next
    traceback.print_exception(type(error), error, entry)
    return 1
  return 0
