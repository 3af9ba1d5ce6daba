"""`smalti run`."""

import argparse
import os

import smalti
from smalti.cli import script
from smalti.pallas import chips
from smalti.pallas.integration import environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
  script.add_arguments(parser, default_chip=f"{chips.HOST} for no virtual chip")
  parser.add_argument(
    "--sanitize",
    action="store_true",
    help="find races, uninitialized values and out-of-bounds reads",
  )
  parser.add_argument(
    "--fallback", action="store_true", help="hand what cannot be compiled to JAX's interpreter"
  )
  parser.add_argument(
    "--strict", action="store_true", help="refuse what the chip refuses, and round dots as it does"
  )
  parser.add_argument("--log", action="store_true", help="print a line for each compiled kernel")
  parser.epilog = """\
examples:
  smalti run --chip tpu-v5e train.py --steps 10
  smalti run --chip h100 --sanitize -m pytest tests/

The exit status is the script's."""


def run(options: argparse.Namespace) -> int:
  script.prepare(options)
  # Through the environment, these reach the processes that the script starts.
  os.environ["SMALTI_CHIP"] = options.chip or chips.HOST
  for name in "sanitize", "strict", "log":
    if getattr(options, name):
      os.environ[f"SMALTI_{name.upper()}"] = "1"
  try:
    smalti.enable(options.chip, sanitize=environment.sanitize(), fallback=options.fallback)
  except (ValueError, RuntimeError) as error:
    options.parser.error(str(error))
  return script.execute(options)
