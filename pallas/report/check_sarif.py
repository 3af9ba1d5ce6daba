"""The report of `check` as SARIF 2.1.0, which code hosts show on the lines of a pull request."""

import json
import pathlib
import urllib.parse
from typing import Any

import smalti
from smalti.pallas.report.check_report import Report
from smalti.pallas.report.diagnostics import Diagnostic, Place


def render(report: Report, root: pathlib.Path) -> str:
  """Files under `root`, which should be the repository's, get relative addresses."""
  rules = {found.code: found.rule for found in report.diagnostics}
  driver = {
    "name": "Smalti",
    "version": smalti.__version__,
    "rules": [{"id": code, "shortDescription": {"text": text}} for code, text in rules.items()],
  }
  run = {
    "tool": {"driver": driver},
    "columnKind": "unicodeCodePoints",
    "results": [_result(found, root) for found in report.diagnostics],
  }
  schema = "https://json.schemastore.org/sarif-2.1.0.json"
  return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _result(found: Diagnostic, root: pathlib.Path) -> dict[str, Any]:
  where = f" (kernel `{found.kernel}` on {found.chip})" if found.kernel else ""
  # In SARIF, square brackets mark links.
  text = f"{found.message}{where}\n{found.hint}".replace("\\", "\\\\")
  return {
    "ruleId": found.code,
    "level": found.severity,
    "message": {"text": text.replace("[", "\\[").replace("]", "\\]")},
    "locations": [_location(found.place, root)],
    "relatedLocations": [_location(place, root) for place in found.related],
  }


def _location(place: Place, root: pathlib.Path) -> dict[str, Any]:
  file = (root / place.file).resolve()
  is_inside = file.is_relative_to(root)
  uri = urllib.parse.quote(file.relative_to(root).as_posix()) if is_inside else file.as_uri()
  region = {"startLine": max(1, place.line)}
  if place.source:
    region |= {"startColumn": place.marked[0] + 1, "endColumn": place.marked[1] + 1}
  return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}
