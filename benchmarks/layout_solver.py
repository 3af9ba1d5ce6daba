"""The layout solver's time and cost, beside an exact integer program (SciPy's HiGHS)."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from scipy import optimize, sparse  # type: ignore[import-untyped]

from smalti.mosaic import layout

RANK = 3
CANDIDATES = [layout.simd(RANK, d, 8, (1,) * RANK) for d in range(RANK)]

# How far back among the values an operand may be: near, as in a kernel, or anywhere.
GRAPHS = {"tree": (1, None), "kernel-like": (2, 8), "random": (2, None)}
SIZES = (100, 1000, 10000)
MAX_EXACT_SIZE = 100


@dataclasses.dataclass(frozen=True)
class Problem:
  costs: list[list[int]]
  edges: list[tuple[int, int, list[int], int]]  # Source, target, permutation, weight.


def generate(size: int, operands: int, reach: int | None) -> Problem:
  rng = np.random.default_rng(0)
  edges = []
  for target, _ in itertools.product(range(1, size), range(operands)):
    source = int(rng.integers(max(0, target - (reach or size)), target))
    order = rng.permutation(RANK) if rng.random() < 0.25 else np.arange(RANK)
    edges.append((source, target, order.tolist(), int(rng.integers(1, 10))))
  return Problem(rng.integers(10, size=(size, RANK)).tolist(), edges)


def state(problem: Problem) -> layout.Solver:
  solver = layout.Solver()
  for costs in problem.costs:
    solver.variable(CANDIDATES, costs)
  for source, target, order, weight in problem.edges:
    solver.relate(source, target, layout.Relation.transposed(order), weight=weight)
  return solver


def least_cost(problem: Problem) -> float:
  """One 0/1 variable for each choice, and one for each edge and choice that breaks it."""
  size, edges = len(problem.costs), len(problem.edges)
  matrix = sparse.lil_array((size + edges * RANK, (size + edges) * RANK))
  for v in range(size):
    matrix[v, v * RANK : (v + 1) * RANK] = 1
  for (e, (source, target, order, _)), d in itertools.product(
    enumerate(problem.edges), range(RANK)
  ):
    columns = [source * RANK + order[d], target * RANK + d, (size + e) * RANK + d]
    matrix[size + e * RANK + d, columns] = [1, -1, 1]
  lower = [1] * size + [0] * (edges * RANK)
  costs = np.append(problem.costs, np.repeat([edge[-1] for edge in problem.edges], RANK))
  upper = [1] * size + [np.inf] * (edges * RANK)
  constraints = optimize.LinearConstraint(matrix, lower, upper)
  return optimize.milp(costs, constraints=constraints, integrality=1, bounds=(0, 1)).fun


T = TypeVar("T")


def timed(fn: Callable[..., T], *args: object) -> tuple[T, float]:
  start = time.process_time()
  return fn(*args), (time.process_time() - start) * 1e3


def main() -> None:
  for (name, shape), size in itertools.product(GRAPHS.items(), SIZES):
    problem = generate(size, *shape)
    solution, ms = timed(state(problem).solve)
    line = f"{name:12} {size:5} variables {ms:7.1f} ms, proven optimal: {solution.optimal!s:5}"
    if size <= MAX_EXACT_SIZE:
      least, exact_ms = timed(least_cost, problem)
      line += f" cost {solution.cost / least:.4f}x HiGHS, time {ms / exact_ms:.1e}x"
    print(line)


if __name__ == "__main__":
  main()
