"""Counts the test cases of a Bazel run. Runs under the machine's own python3.

Usage: count_tests.py EVENTS TOTALS. EVENTS is the file written by --build_event_json_file. TOTALS
keeps the counts from one run to the next, and need not exist.
"""

import collections
import json
import pathlib
import sys
import urllib.parse
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree


def _outcome(case: ElementTree.Element) -> str:
  if case.find("failure") is not None or case.find("error") is not None:
    return "failed"
  return "skipped" if case.get("status") == "notrun" else "passed"


def _cases(result: dict[str, Any]) -> list[str]:
  outcomes = []
  for output in result.get("testActionOutput", []):
    if output["name"] == "test.xml":
      path = urllib.parse.unquote(urllib.parse.urlparse(output["uri"]).path)
      try:
        outcomes += [_outcome(case) for case in ElementTree.parse(path).iter("testcase")]
      except (OSError, ElementTree.ParseError):
        outcomes.append("failed")
  # A test can crash or time out without a case to blame.
  if result.get("status") != "PASSED" and "failed" not in outcomes:
    outcomes.append("failed")
  return outcomes


def summary(events: Iterable[dict[str, Any]], counts: collections.Counter[str]) -> str:
  """Adds the cases of `events` to `counts`."""
  for event in events:
    if "testResult" in event:
      counts.update(_cases(event["testResult"]))
    elif "completed" in event and not event["completed"].get("success"):
      counts["failed"] += 1  # A target that did not build.
  skipped = f"{counts['skipped']} skipped\n" if counts["skipped"] else ""
  return f"{skipped}{counts['passed']} passed, {counts['failed']} failed"


if __name__ == "__main__":
  events, totals = map(pathlib.Path, sys.argv[1:])
  counts = collections.Counter[str](json.loads(totals.read_text()) if totals.exists() else {})
  print(summary(map(json.loads, events.read_text().splitlines()), counts))
  totals.write_text(json.dumps(counts))
