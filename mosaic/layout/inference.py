"""The layout solver, with source locations on what goes in and what comes out."""

import dataclasses
from collections.abc import Sequence

from smalti.mosaic.ir import errors
from smalti.mosaic.layout import _layout

_SAME = _layout.Relation.same()


class LayoutConflict(ValueError):
  """No layouts meet the constraints. `locations` holds the lines at fault."""

  def __init__(self, message: str, locations: tuple[errors.Location, ...] = ()) -> None:
    super().__init__(message)
    self.locations = locations


@dataclasses.dataclass(frozen=True, slots=True)
class PaidRelayout:
  """A relation that the solution breaks."""

  index: int  # As `Solver.relate` returned it.
  source: int
  target: int
  location: errors.Location
  cost: float


@dataclasses.dataclass(frozen=True, slots=True)
class Solution:
  layouts: tuple[_layout.Layout, ...]  # By variable.
  relayouts: tuple[PaidRelayout, ...]
  cost: float
  optimal: bool  # Whether the cost is proven least over the candidates.


class Solver:
  """Gives each variable a layout at least total cost. Earlier candidates win ties."""

  def __init__(self) -> None:
    self._solver = _layout.Solver()
    self._locations: list[errors.Location] = []
    self._relations: list[tuple[int, int, errors.Location]] = []

  def _site(self, location: errors.Location) -> int:
    self._locations.append(location)
    return len(self._locations) - 1

  def variable(
    self,
    candidates: Sequence[_layout.Layout] = (),
    costs: Sequence[float] = (),
    *,
    is_open: bool = False,
    location: errors.Location = errors.UNKNOWN,
  ) -> int:
    """Adds a variable, with a cost for each candidate or for none.

    If it has no candidates or `is_open`, it may also take any layout that its neighbours imply.
    Its own candidates are then defaults.
    """
    return self._solver.add_variable(candidates, costs, is_open, self._site(location))

  def pin(
    self, variable: int, layout: _layout.Layout, location: errors.Location = errors.UNKNOWN
  ) -> None:
    self._solver.pin(variable, layout, self._site(location))

  def relate(
    self,
    source: int,
    target: int,
    relation: _layout.Relation = _SAME,
    *,
    weight: float | None = None,
    shape: Sequence[int] | None = None,
    location: errors.Location = errors.UNKNOWN,
  ) -> int:
    """Adds a relation, which must hold unless it has a `weight`.

    Breaking it costs `weight`. Given the `shape` of the value that moves (the source's; for a
    reduction, the target's), it costs `weight` times that relayout's own cost.
    """
    index = self._solver.relate(source, target, relation, weight, shape, self._site(location))
    self._relations.append((source, target, location))
    return index

  def solve(self) -> Solution:
    """Raises LayoutConflict if there is no solution."""
    conflict, layouts, paid, cost, optimal = self._solver.solve()
    if conflict:
      demands = ", but ".join(f"{self._locations[site]} {text}" for site, text in conflict)
      raise LayoutConflict(
        f"Cannot infer layouts: {demands}. Cast the value to the layout that its use needs.",
        tuple(self._locations[site] for site, _ in conflict),
      )
    relayouts = tuple(PaidRelayout(i, *self._relations[i], price) for i, price in paid)
    return Solution(layouts, relayouts, cost, optimal)
