"""The pytest plugin's summary: the kernels that ran, and each finding with its test.

What a test saw travels on its reports, as plain lists, so xdist brings it to the controller.
"""

import collections
import contextlib
import re
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import pytest

from smalti.pallas.report.diagnostics import Diagnostic
from smalti.pallas.report.words import counted

_SEEN = pytest.StashKey[dict[str, list[Any]]]()
_KERNELS_ERROR = re.compile(r"^(?:[A-Z_]+: )*(.*(?:, in kernel `|deadlock in kernel).*)", re.M)


class Summary:
  def __init__(self) -> None:
    self._chips: dict[str, dict[str, None]] = collections.defaultdict(dict)  # By kernel.
    self._is_asked_for = False
    self._findings: dict[tuple[str, str], None] = {}

  @contextlib.contextmanager
  def watching(self, item: pytest.Item) -> Iterator[None]:
    from smalti.pallas.check import calls
    from smalti.pallas.integration import observers, settings, strict

    seen = item.stash[_SEEN] = {"kernels": [], "error": [], "warning": []}

    def note_kernel(ctx: Any, params: Mapping[str, Any]) -> None:
      if "cpu" not in ctx.module_context.platforms:
        return
      call, chip = calls.Call.of(ctx, params), getattr(settings.current(), "chip", None)
      seen["kernels"].append([f"`{call.name}` at {call.place}", str(chip or "host")])

    def note_finding(found: Diagnostic) -> None:
      seen[found.severity].append(f"{found.place}: {found.severity}[{found.code}]: {found.message}")

    with observers.added(observers.OF_KERNELS, note_kernel):
      with observers.added(strict.LISTENERS, note_finding):
        yield

  @pytest.hookimpl(wrapper=True)
  def pytest_runtest_makereport(
    self, item: pytest.Item, call: pytest.CallInfo[None]
  ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if seen := item.stash.get(_SEEN, None):
      findings = list(seen["warning"])
      if report.failed:  # An error that the test expects is no finding.
        raised = str(call.excinfo.value) if call.excinfo else ""
        findings += seen["error"] or _KERNELS_ERROR.findall(raised)[:1]
      vars(report)["smalti"] = {"kernels": list(seen["kernels"]), "findings": findings}
      for notes in seen.values():
        notes.clear()
    return report

  def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
    if seen := getattr(report, "smalti", None):
      self._is_asked_for = True
      for kernel, chip in seen["kernels"]:
        self._chips[kernel][chip] = None
      self._findings.update(dict.fromkeys((report.nodeid, text) for text in seen["findings"]))

  def pytest_terminal_summary(self, terminalreporter: Any) -> None:
    if not self._is_asked_for:
      return
    terminalreporter.section("smalti")
    write = terminalreporter.write_line
    write(
      f"{counted(len(self._chips), 'kernel')} ran, with {counted(len(self._findings), 'finding')}"
    )
    for kernel, chips in sorted(self._chips.items()):
      write(f"  {kernel}, on {', '.join(sorted(chips))}")
    for test, text in sorted(self._findings):
      write(test, bold=True)
      write(f"  {text}")
