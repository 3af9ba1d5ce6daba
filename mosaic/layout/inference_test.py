"""The layout solver: against brute force, on each target's constraints, and on conflicts."""

import itertools
import math

import numpy as np
from absl.testing import absltest, parameterized

from smalti.mosaic import layout as L
from smalti.mosaic.ir import errors
from smalti.mosaic.layout.layout_test_util import TCGEN05

ROWS, COLUMNS = L.simd(2, 0, 8, (1, 1)), L.simd(2, 1, 8, (1, 1))
COLUMN = L.wgmma().reduce([0])


def line(n):
  return errors.Location("kernel.py", n)


def pinned(solver, layout, n=0):
  variable = solver.variable()
  solver.pin(variable, layout, line(n))
  return variable


class SolverTest(parameterized.TestCase):
  def assert_conflict(self, solver, *lines):
    with self.assertRaises(L.LayoutConflict) as caught:
      solver.solve()
    self.assertCountEqual(caught.exception.locations, map(line, lines))
    for n in lines:
      self.assertIn(f"kernel.py:{n} ", str(caught.exception))

  def test_agrees_with_brute_force(self):
    layouts = [L.simd(3, d, 8, (1, 1, 1)) for d in range(3)]
    conflicts = 0
    for seed in range(150):
      rng = np.random.default_rng(seed)
      solver, costs, relations = L.Solver(), [], []
      n = rng.integers(1, 7)
      for _ in range(n):
        costs.append({d: rng.integers(4) for d in rng.permutation(3)[: rng.integers(2, 4)]})
        solver.variable([layouts[d] for d in costs[-1]], list(costs[-1].values()))
      for _ in range(rng.integers(2 * n)):
        (a, b), order = rng.integers(n, size=2), rng.permutation(3)
        weight = None if rng.random() < 0.3 else rng.integers(6)
        solver.relate(a, b, L.Relation.transposed(order), weight=weight)
        relations.append((a, b, order, math.inf if weight is None else weight))

      def broken(x, relations=relations):
        return {i: w for i, (a, b, order, w) in enumerate(relations) if order[x[b]] != x[a]}

      def total(x, costs=costs):
        return sum(c[d] for c, d in zip(costs, x, strict=True)) + sum(broken(x).values())

      least = min(map(total, itertools.product(*costs)))
      if least == math.inf:
        conflicts += 1
        self.assertRaises(L.LayoutConflict, solver.solve)
        continue
      solution = solver.solve()
      chosen = [layout.lane_dim for layout in solution.layouts]
      self.assertEqual((solution.cost, total(chosen), solution.optimal), (least, least, True))
      self.assertEqual({r.index: r.cost for r in solution.relayouts}, broken(chosen))
    self.assertBetween(conflicts, 5, 100)

  @parameterized.parameters((ROWS, COLUMNS), (COLUMNS, ROWS))
  def test_ties_go_to_the_first_candidate_of_the_first_variable(self, first, second):
    solver = L.Solver()
    solver.relate(solver.variable([first, second]), solver.variable([second, first]), weight=1)
    self.assertEqual(solver.solve().layouts, (first, first))

  def test_a_transpose_is_paid_where_it_is_cheapest(self):
    solver = L.Solver()
    load = solver.variable([L.simd(2, 1, 16, (6, 2)), ROWS], [0, 100])
    store = solver.variable([COLUMNS, ROWS], [0, 100])
    buffer = solver.variable([COLUMNS, ROWS])
    solver.relate(buffer, load, L.Relation.accessed([0, 1]), weight=3, location=line(7))
    solver.relate(buffer, store, L.Relation.accessed([1, 0]), weight=5)
    solution = solver.solve()
    self.assertEqual([layout.lane_dim for layout in solution.layouts], [1, 1, 0])
    self.assertEqual(solution.relayouts, (L.PaidRelayout(0, buffer, load, line(7), 3),))

  def test_an_operand_broadcast_along_the_lanes_is_free(self):
    for buffer in (ROWS, COLUMNS):
      self.assertTrue(L.Relation.accessed([0, None]).holds(buffer, COLUMNS))
    self.assertFalse(L.Relation.accessed([0, None]).holds(COLUMNS, ROWS))

  def test_relayouts_are_priced_by_what_moves(self):
    solver = L.Solver()
    shifted = [L.tpu(2, offsets=offsets) for offsets in ((0, 1), (1, 0))]
    solver.relate(pinned(solver, L.tpu(2)), solver.variable(shifted), weight=1, shape=(4, 64))
    self.assertEqual(solver.solve().layouts[1], shifted[1])

  def test_one_column_broadcasts_to_two_layouts(self):
    solver = L.Solver()
    column = solver.variable()
    results = []
    for layout in (L.wgmma(), TCGEN05):
      results.append(solver.variable())
      solver.relate(column, results[-1], L.Relation.broadcast([1]))
      solver.relate(results[-1], pinned(solver, layout))
    layouts = solver.solve().layouts
    self.assertEqual([layouts[v] for v in (column, *results)], [COLUMN, L.wgmma(), TCGEN05])

  def test_an_operand_does_not_determine_its_broadcast(self):
    solver = L.Solver()
    result = solver.variable(location=line(4))
    solver.relate(pinned(solver, COLUMN), result, L.Relation.broadcast([1]))
    self.assert_conflict(solver, 4)

  def test_a_default_yields_to_a_consumer(self):
    solver = L.Solver()
    result = solver.variable([L.wgmma()], is_open=True)
    solver.relate(pinned(solver, COLUMN), result, L.Relation.broadcast([1]))
    self.assertEqual(solver.solve().layouts[result], L.wgmma())
    solver.relate(result, pinned(solver, TCGEN05))
    self.assertEqual(solver.solve().layouts[result], TCGEN05)

  def test_layouts_spread_through_every_relation(self):
    solver = L.Solver()
    a, b, c = solver.variable(), solver.variable(), solver.variable()
    solver.relate(a, pinned(solver, L.tpu(3)), L.Relation.reshaped((32, 128), (2, 16, 128)))
    solver.relate(b, a, L.Relation.transposed([1, 0]))
    solver.relate(b, c, L.Relation.reduced([1]))
    self.assertEqual(solver.solve().layouts[c], L.tpu(1, offsets=(None, 0)))

  @parameterized.product(length=(0, 1, 50), reduce=(False, True), pins_first=(False, True))
  def test_a_conflict_names_both_pins(self, length, reduce, pins_first):
    solver = L.Solver()
    chain = [solver.variable(location=line(1)) for _ in range(length + 2)]
    if pins_first:
      chain.append(chain.pop(1))
    solver.pin(chain[0], L.wgmma(), line(10))
    solver.pin(chain[-1], TCGEN05.reduce([1] if reduce else []), line(20))
    for a, b in itertools.pairwise(chain):
      solver.relate(a, b, L.Relation.reduced([1] if reduce and b == chain[-1] else []))
    self.assert_conflict(solver, 10, 20)

  def test_a_pin_conflicts_with_a_pin_or_with_the_candidates(self):
    solver = L.Solver()
    solver.pin(pinned(solver, ROWS, 1), COLUMNS, line(2))
    self.assert_conflict(solver, 1, 2)
    solver = L.Solver()
    solver.pin(solver.variable([ROWS], location=line(3)), COLUMNS, line(4))
    self.assert_conflict(solver, 3, 4)

  def test_a_cycle_that_transposes_names_its_relation(self):
    solver = L.Solver()
    carry = pinned(solver, ROWS, 1)
    solver.relate(carry, carry, L.Relation.transposed([1, 0]), location=line(2))
    self.assert_conflict(solver, 1, 2)

  def test_rejects_bad_arguments(self):
    solver = L.Solver()
    v = solver.variable([ROWS])
    self.assertRaisesRegex(ValueError, "no variable 1", solver.relate, v, 1)
    self.assertRaisesRegex(ValueError, "2 costs", solver.variable, [ROWS], [1, 2])
    self.assertRaisesRegex(ValueError, "finite", solver.relate, v, v, weight=math.nan)
    solver.relate(v, v, L.Relation.accessed([0, 2]))
    self.assertRaisesRegex(ValueError, "no dimension 2", solver.solve)


if __name__ == "__main__":
  absltest.main()
