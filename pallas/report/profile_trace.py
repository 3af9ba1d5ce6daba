"""A profile in Chrome's trace format, which Perfetto opens."""

import collections
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from smalti.pallas.report.profile_report import Event, Kernel, Profile


def render(profile: Profile) -> str:
  """Each kernel is a process. One call of each is shown, and they follow each other."""
  records: list[dict[str, Any]] = []
  start = 0.0
  for process, kernel in enumerate(profile.kernels, 1):
    records += ({**record, "pid": process} for record in _records(kernel, process, start))
    start += _call(kernel).seconds
  about = {"chip": profile.chip, "seconds": profile.seconds, "assumptions": profile.assumptions}
  return json.dumps({"traceEvents": records, "displayTimeUnit": "ns", "otherData": about})


def tracks(events: Iterable[Event]) -> dict[str, list[list[Event]]]:
  """By track, as few rows as keep the events of a row from overlapping."""
  found: dict[str, list[list[Event]]] = collections.defaultdict(list)
  for event in sorted(events, key=lambda event: event.start):
    rows = found[event.track]
    free = (row for row in rows if row[-1].start + row[-1].seconds <= event.start + 1e-13)
    if row := next(free, None):
      row.append(event)
    else:
      rows.append([event])
  return {name: found[name] for name in sorted(found, key=_in_counting_order)}


def _in_counting_order(name: str) -> str:
  return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _call(kernel: Kernel) -> Event:
  return Event("call", "call", kernel.name, 0, kernel.seconds / max(1, kernel.calls), kernel.place)


def _records(kernel: Kernel, process: int, start: float) -> Iterator[dict[str, Any]]:
  yield {"ph": "M", "name": "process_name", "args": {"name": kernel.name}}
  rows = [[_call(kernel)], *(row for rows in tracks(kernel.timeline).values() for row in rows)]
  for number, row in enumerate(rows):
    thread = {"tid": 10_000 * process + number}  # Perfetto wants it unique among all processes.
    yield {"ph": "M", "name": "thread_name", "args": {"name": row[0].track}, **thread}
    yield {"ph": "M", "name": "thread_sort_index", "args": {"sort_index": number}, **thread}
    reached = 0
    for event in row:
      # Perfetto counts whole nanoseconds, and drops a slice that overlaps the last by one.
      first = max(reached, round((start + event.start) * 1e9))
      reached = max(first, round((start + event.start + event.seconds) * 1e9))
      times = {"ts": first / 1e3, "dur": (reached - first) / 1e3}
      where = {"line": str(event.place), "source": event.place.source.strip()}
      yield {"ph": "X", "name": event.name, "cat": event.kind, "args": where, **times, **thread}
