"""Whether the configuration that won on the chip is among the model's best fifth.

For each problem, the winner is ranked against a random sample of the other configurations in
tokamax's own list. Those that `smalti.tune` would drop are left out, and a tie counts as half.
"""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence

from smalti.benchmarks.chip_times import cases, timings
from smalti.pallas.profile import api

_BEST, _WANTED = 0.2, 0.8


def problems(chip: str, op: str, count: int) -> Iterator[timings.Timing]:
  """The first that still trace, and for which there is a choice."""
  traced = (timing for timing in timings.every(chip, op) if timings.traced(timing).program)
  return itertools.islice((timing for timing in traced if timings.rivals(timing, 1)), count)


def rank(winner: float, rivals: Sequence[float]) -> float:
  """The fraction of the rivals that the model prefers."""
  ahead = [0.5 if math.isclose(rival, winner, rel_tol=1e-6) else rival < winner for rival in rivals]
  return sum(ahead) / len(ahead)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("chips", nargs="*", default=timings.CHIPS)
  parser.add_argument("--without", nargs="*", default=(), metavar="OP", help="leave these out")
  parser.add_argument("--problems", type=int, default=2, help="of each op on each chip")
  parser.add_argument("--rivals", type=int, default=20, help="for each problem")
  options = parser.parse_args()
  os.environ["SMALTI_LIBTPU"] = "0"
  ranks = []
  print("| Problem | Rivals | Refused | Ahead of the winner | Winner over the best |")
  print("|---|--:|--:|--:|--:|")
  for chip in options.chips:
    model = api.model_of(chip)
    for op in (op for op in timings.ops(chip) if op not in options.without):
      for timing in problems(chip, op, options.problems):
        every = [timings.traced(timing), *timings.rivals(timing, options.rivals)]
        winner, *rivals = (
          cases.Case.of(timing, x.program, model).seconds(model) for x in every if x.program
        )
        if rivals:
          ranks.append(rank(winner, rivals))
          refused, regret = len(every) - 1 - len(rivals), winner / min(winner, *rivals)
          print(
            f"| {timing} | {len(rivals)} | {refused} | {ranks[-1]:.0%} | {regret:.2f} |", flush=True
          )
  hits = sum(each <= _BEST for each in ranks)
  print(f"\nThe winner is in the model's best fifth for {hits} of {len(ranks)} problems.")
  sys.exit(hits < _WANTED * len(ranks))


if __name__ == "__main__":
  main()
