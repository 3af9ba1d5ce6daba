"""The arguments and output of `smalti bench`."""

import argparse
import dataclasses
import json
import os
import pathlib
import platform
import subprocess
import sys

from smalti.cli.bench import catalog, chart, results

# Some machines set these to hold an old OpenBLAS back, which would flatter Smalti.
OPENBLAS_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def _positive(text: str) -> int:
  if not text.isdecimal() or int(text) < 1:
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
  return int(text)


def _workload(name: str) -> str:
  if name not in catalog.WORKLOADS:
    raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(catalog.WORKLOADS)}")
  return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
  names = ", ".join(catalog.WORKLOADS)
  add = parser.add_argument
  add("workloads", nargs="*", type=_workload, metavar="WORKLOAD", help=f"by default all: {names}")
  add("--scale", type=_positive, default=4, help="multiplies each problem's size (default: 4)")
  add("--rounds", type=_positive, default=7, help="turns for each contender (default: 7)")
  add(
    "--interpreter-limit",
    type=float,
    default=30,
    metavar="SECONDS",
    help="give up on one of JAX's interpreters after this long; 0 skips them (default: 30)",
  )
  add("--json", action="store_true", help="print JSON in place of the table")
  add("--chart", type=pathlib.Path, metavar="FILE.svg", help="also draw a chart")


def _machine() -> str:
  from smalti.jaxlib_ext.system import cores
  from smalti.mosaic.cpu.llvm import target

  host = target.host()
  vectors = f"{8 * host.vector_bytes}-bit vectors"
  return f"{cores.usable()} cores of {platform.machine()} {host.cpu}, {vectors}"


def run(arguments: argparse.Namespace) -> int:
  """Returns 1 if any of Smalti's results is wrong."""
  if any(name in os.environ for name in OPENBLAS_HANDICAPS):  # Read when NumPy loads.
    clean = {k: v for k, v in os.environ.items() if k not in OPENBLAS_HANDICAPS}
    return subprocess.run([sys.executable, *sys.orig_argv[1:]], env=clean).returncode
  from smalti.cli.bench import measure

  names, found = arguments.workloads or list(catalog.WORKLOADS), []
  for i, name in enumerate(names, 1):

    def progress(step: str) -> None:
      if sys.stderr.isatty():
        print(f"\r\033[K[{i}/{len(names)}] {name}: {step}", end="", file=sys.stderr, flush=True)
      elif step == "compiling":
        print(f"[{i}/{len(names)}] {name}", file=sys.stderr, flush=True)

    settings = arguments.scale, arguments.rounds, arguments.interpreter_limit
    found.append(measure.measure(name, *settings, progress))
  if sys.stderr.isatty():
    print("\r\033[K", end="", file=sys.stderr)

  # The best of the whole run: a peak that was timed at a busy moment would flatter its workload.
  peak = max(result.peak_flops_per_second for result in found)
  found = [dataclasses.replace(result, peak_flops_per_second=peak) for result in found]
  machine = f"{_machine()}, peak {peak / 1e9:.0f} GFLOP/s"
  if arguments.json:
    rows = [dataclasses.asdict(result) for result in found]
    print(json.dumps({"machine": machine, "scale": arguments.scale, "results": rows}, indent=2))
  else:
    print(f"{machine}. A peer's column is its time over Smalti's.\n\n{results.table(found)}")
  if arguments.chart:
    # Bazel runs a binary in another folder than the user's.
    path = pathlib.Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), arguments.chart)
    path.write_text(chart.draw(found, machine), encoding="utf-8")
  return int(any(result.timings[results.SMALTI].note for result in found))
