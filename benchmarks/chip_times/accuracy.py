"""The profiler's error against the timings of each chip and op, beside that of a plain roofline.

The roofline is the longer of FLOPs and HBM bytes at the chip's peaks, for each kernel and fusion.
"""

import argparse
import dataclasses
import pathlib
import statistics
import sys
import time
from collections.abc import Sequence

from smalti.benchmarks.chip_times import cases, fit, plot, timings
from smalti.pallas.profile import api, summary
from smalti.pallas.profile.model import Model

_FITTED_ERROR, _OTHER_ERROR, _WITHIN, _SECONDS = 0.15, 0.25, 0.9, 2


@dataclasses.dataclass(frozen=True)
class Result:
  timing: timings.Timing
  predicted: float
  roofline: float
  cpu_seconds: float  # To trace and profile it.


def predict(timing: timings.Timing, model: Model) -> Result | None:
  traced = timings.traced(timing)
  if traced.program is None:
    return None
  began = time.process_time()
  profile = summary.of(traced.program, model)
  cpu_seconds, peaks = traced.cpu_seconds + time.process_time() - began, profile.peaks
  sizes = [(x.flops, x.hbm_bytes) for x in profile.kernels]
  sizes += [(x.flops, x.hbm_bytes) for x in profile.outside]
  roofline = sum(max(flops / peaks.flops, moved / peaks.hbm_bytes) for flops, moved in sizes)
  return Result(timing, profile.seconds, roofline, cpu_seconds)


def errors(results: Sequence[Result], of: str = "predicted") -> cases.Accuracy:
  return cases.accuracy([getattr(r, of) / r.timing.seconds for r in results])


def row(chip: str, op: str, results: Sequence[Result], lost: int, total: int) -> str:
  both = errors(results), errors(results, "roofline")
  figures = [f"{x:.0%}" for each in both for x in (each.median_error, each.within_half)]
  return f"| {' | '.join(map(str, (chip, op, total, len(results), lost, *figures)))} |"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("chips", nargs="*", default=timings.CHIPS)
  parser.add_argument("--sample", type=int, help="timings of each op on each chip (default: all)")
  parser.add_argument("--plot", type=pathlib.Path, metavar="FILE.svg", help="draw them all")
  parser.add_argument("--save", action="store_true", help="record each chip's error for reports")
  parser.add_argument("--worst", type=int, default=0, metavar="N", help="list the worst N")
  options = parser.parse_args()
  print("| Chip | Op | Timings | Predicted | Do not trace | Median error | Within 1.5x ", end="")
  print("| Roofline: median error | Within 1.5x |\n|---|---|" + "--:|" * 7)
  every: list[Result] = []
  missed, all_lost, all_total = [], 0, 0
  for chip in options.chips:
    model = api.model_of(chip)
    for op in timings.ops(chip):
      measured, is_fitted = timings.every(chip, op), timings.is_fitted(chip, op)
      found = [predict(timing, model) for timing in measured[: options.sample]]
      if results := list(filter(None, found)):
        lost = len(found) - len(results)
        print(
          row(chip, f"`{op}`{' (fitted)' * is_fitted}", results, lost, len(measured)), flush=True
        )
        every, all_lost, all_total = every + results, all_lost + lost, all_total + len(measured)
        if errors(results).median_error > (_FITTED_ERROR if is_fitted else _OTHER_ERROR):
          missed.append(f"the median error of {op} on {chip}")
    if options.save:
      own = errors([r for r in every if r.timing.chip == chip])
      fit.save(chip, {"accuracy": dataclasses.asdict(own)})
  print(row("All", "", every, all_lost, all_total))
  seconds = statistics.median(r.cpu_seconds for r in every)
  print(f"\nA profile takes {seconds:.2f} s of CPU time, tracing included, as the median.")
  ratios = sorted(
    ((r.predicted / r.timing.seconds, r.timing) for r in every), key=lambda x: -max(x[0], 1 / x[0])
  )
  for ratio, timing in ratios[: options.worst]:
    print(f"{ratio:5.2f} of {timing.seconds * 1e3:.3f} ms for {timing}: {timing.config}")
  if options.plot:
    options.plot.write_text(plot.svg([(r.timing, r.predicted) for r in every]), encoding="utf-8")
  missed += ["the share within a factor of 1.5"] * (errors(every).within_half < _WITHIN)
  missed += ["the time of a profile"] * (seconds > _SECONDS)
  sys.exit(f"Missed: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
  main()
