"""What `smalti.check` returns."""

import dataclasses
from collections.abc import Callable

from smalti.pallas.report import check_json, check_page, check_text
from smalti.pallas.report.budget import Budget
from smalti.pallas.report.diagnostics import Diagnostic, Place
from smalti.pallas.report.explanation import Explanation


@dataclasses.dataclass(frozen=True, repr=False)
class Kernel:
  name: str
  place: Place
  budgets: list[Budget]
  diagnostics: list[Diagnostic]
  libtpu: str | None  # 'accepted', 'refused', or 'not asked: ' and why. None for a GPU.
  explain: Callable[[], Explanation]  # Put off, so that a caller who wants `ok` does not wait.
  chip: str = ""
  refusal: Exception | None = None  # What JAX's own lowering raised.

  @property
  def memory_bytes(self) -> dict[str, int]:
    """The most that it holds at once in each memory, padding and multiple buffering included."""
    return {budget.space: budget.bytes for budget in self.budgets}

  def __repr__(self) -> str:
    return f"Kernel({self.name!r}, memory_bytes={self.memory_bytes})"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
  chip: str
  kernels: list[Kernel]
  diagnostics: list[Diagnostic]

  @property
  def ok(self) -> bool:
    """Whether nothing was found for which the chip would refuse a kernel. Warnings may remain."""
    return not any(diagnostic.severity == "error" for diagnostic in self.diagnostics)

  def __str__(self) -> str:
    return check_text.render(self)

  def __repr__(self) -> str:
    return f"<Report: {check_text.summary(self)}>"

  def to_json(self) -> str:
    """The diagnostics, and each kernel's memory, grid and lines."""
    return check_json.render(self)

  def to_html(self) -> str:
    """One page, with pictures, that loads nothing and has no scripts."""
    return check_page.document(self)

  def _repr_html_(self) -> str:
    return check_page.fragment(self)
