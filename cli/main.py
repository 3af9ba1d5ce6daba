"""The `smalti` command. Nothing here imports JAX, so that `--help` answers at once."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import smalti

# Each has a module of its name here, with `add_arguments(parser)` and `run(options) -> int`.
COMMANDS = {
  "run": "run a script with its Pallas kernels compiled for this CPU",
  "check": "tell whether a chip would take each kernel that a script calls",
  "explain": "show the layouts, grid and memory of each kernel that a script calls",
  "profile": "predict the time on a chip of each kernel that a script calls",
  "bench": "time shipped kernels beside plain XLA, JAX's interpreters and other libraries",
  "info": "print versions, CPU features and chips",
}


def _parser() -> argparse.ArgumentParser:
  parser = argparse.ArgumentParser(
    prog="smalti",
    description="Run, check, explain and profile Pallas kernels for TPUs and GPUs, on a CPU.",
    epilog="`smalti COMMAND --help` describes each command.",
  )
  parser.add_argument("--version", action="version", version=f"smalti {smalti.__version__}")
  commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
  for name, purpose in COMMANDS.items():
    module = importlib.import_module(f"smalti.cli.{name}")
    command = commands.add_parser(
      name,
      help=purpose,
      description=f"{purpose[0].upper()}{purpose[1:]}.",
      formatter_class=argparse.RawDescriptionHelpFormatter,
      allow_abbrev=False,
    )
    module.add_arguments(command)
    command.set_defaults(run=module.run, parser=command)
  return parser


def main(argv: Sequence[str] | None = None) -> int:
  options = _parser().parse_args(argv)
  os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
  os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Or JAX would claim an accelerator it finds.
  try:
    status = options.run(options)
    sys.stdout.flush()
    return status
  except KeyboardInterrupt:
    return 130
  except BrokenPipeError:  # As under `| head`. Python would complain when it flushes at exit.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 141


if __name__ == "__main__":
  sys.exit(main())
