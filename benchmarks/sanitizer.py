"""Sanitized runs beside plain ones, and beside JAX's interpreter. Takes workloads by name."""

import argparse

import jax

import smalti
from smalti.cli.bench import catalog, interpreters, measure, results
from smalti.cli.bench.workload import Workload, error


def _compiled(job: Workload) -> measure.Contender:
  """It keeps the settings in force now."""
  executable = jax.jit(job.kernel).lower(*job.args).compile()
  return lambda: jax.block_until_ready(executable(*job.args))


def row(name: str, options: argparse.Namespace) -> list[str]:
  entry, runs = catalog.WORKLOADS[name], {}
  for mode in "plain", "sanitized":
    with smalti.enabled(entry.chip, sanitize=mode == "sanitized"):
      job = entry.build(options.scale)
      runs[mode] = _compiled(job)
  if error(runs["sanitized"](), runs["plain"]()) > job.tolerance:
    raise SystemExit(f"{name} gives other results when it is sanitized")
  plain, sanitized = measure.best_times(runs, options.rounds).values()
  cells = [name, f"{plain * 1e3:.1f}", f"{sanitized * 1e3:.1f}", f"{sanitized / plain:.2f}"]
  if not options.limit:
    return [*cells, "", ""]
  theirs = interpreters.run(name, options.scale, "InterpretParams", options.limit)
  if "seconds" not in theirs:
    return [*cells, theirs["note"], ""]
  return [*cells, f"{theirs['seconds'] * 1e3:.0f}", f"{theirs['seconds'] / sanitized:.0f}"]


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("workloads", nargs="*", default=list(catalog.WORKLOADS))
  parser.add_argument("--scale", type=int, default=1)
  parser.add_argument("--rounds", type=int, default=3)
  parser.add_argument("--limit", type=float, default=90, help="seconds for an interpreter; 0 skips")
  options = parser.parse_args()
  heading = ["Workload", "Plain, ms", "Sanitized, ms", "Slower by", "Interpreter, ms", "Faster by"]
  print(results.markdown(heading, [row(name, options) for name in options.workloads]))


if __name__ == "__main__":
  main()
