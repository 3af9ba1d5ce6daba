"""`smalti.tune`: ranks a function's configurations by their time on a chip."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from smalti.pallas.check import api as check
from smalti.pallas.chips import Chip
from smalti.pallas.profile import api, summary

_T = TypeVar("_T")
_BAR_WIDTH = 30
_MOST_REASONS = 5

Candidate = Mapping[str, Any]


class Ranking(list[tuple[Candidate, float]]):
  """Candidates with their seconds, the fastest first."""

  refused: list[tuple[Candidate, str]]  # The others, each with its first error.
  doubtful: list[tuple[Candidate, str]]  # Those in the list that the chip may yet refuse, and why.


def tune(
  fn: Callable[..., Any],
  candidates: Iterable[Candidate],
  *args: Any,
  chip: str = check.DEFAULT_CHIP,
) -> Ranking:
  """Checks and profiles `fn(*args, **candidate)` for each candidate. Nothing runs.

  Args:
    fn: a function that JAX can trace.
    candidates: dictionaries of keyword arguments, such as block sizes.
    *args: its other arguments, as for `profile`.
    chip: one of those that `smalti info` lists.

  Returns:
    A list of `(candidate, seconds)`, the fastest first. Those that do not trace, or that the chip
    would refuse, are in its attribute `refused` instead, as `(candidate, reason)`. `doubtful`
    has, in that form, those in the list on which `check` has a warning.

  Raises:
    ValueError: if there is no candidate, or all are refused.
  """
  model = api.model_of(chip)
  listed = list(candidates) if isinstance(candidates, Iterable) else [candidates]
  if not all(isinstance(each, Mapping) for each in listed):
    raise TypeError(
      "`tune` takes a function, then a list of dictionaries of its keyword arguments, such as "
      "`[{'block': 128}, {'block': 256}]`, and then its other arguments."
    )
  if not listed:
    raise ValueError("`tune` has been given no candidate.")
  timed, refused, doubtful = [], [], []
  for candidate in _with_progress(listed, f"tuning for {model.chip}"):
    bound = api.Bound(fn, args, candidate)
    error, warning = objections(bound, model.chip)
    if error:
      refused.append((candidate, error))
    else:
      timed.append((candidate, summary.of(bound.program(model.chip), model).seconds))
      doubtful += [(candidate, warning)] * bool(warning)
  if not timed:
    reasons = "".join(f"\n  {each}: {reason}" for each, reason in refused[:_MOST_REASONS])
    more = f"\n  and {len(refused) - _MOST_REASONS} more" * (len(refused) > _MOST_REASONS)
    raise ValueError(f"{model.chip} would refuse every candidate:{reasons}{more}")
  ranking = Ranking(sorted(timed, key=lambda pair: pair[1]))
  ranking.refused, ranking.doubtful = refused, doubtful
  return ranking


def objections(bound: api.Bound, chip: Chip) -> tuple[str, str]:
  """The first error and the first warning that `check` finds, if it finds any."""
  found = bound.check(chip).diagnostics
  first = {d.severity: f"{d.code} at {d.place}: {d.message}" for d in reversed(found)}
  return first.get("error", ""), first.get("warning", "")


def _with_progress(items: Sequence[_T], label: str) -> Iterator[_T]:
  """Draws a bar on standard error if that is a terminal, and wipes it at the end."""
  stream = sys.stderr
  if stream is None or not stream.isatty():
    yield from items
    return
  try:
    for done, item in enumerate(items):
      bar = ("#" * (_BAR_WIDTH * done // len(items))).ljust(_BAR_WIDTH, "-")
      print(f"\r{label} [{bar}] {done}/{len(items)}", end="", file=stream, flush=True)
      yield item
  finally:
    print("\r\x1b[K", end="", file=stream, flush=True)
