"""Inference for a made-up chip, which wants rows along its lanes unless a cast says otherwise."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir, layout
from smalti.mosaic.ir import dtypes, errors, ops
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.layout import constraints

ROWS = layout.tpu(2)
COLUMNS = ROWS.transpose([1, 0])
SHAPE = (128, 128)


class Chip(constraints.Chip):
  def __init__(self, transposes=True):
    self.transposes = transposes

  def defaults(self, x):
    return [layout.tpu(x.rank)]

  def splat(self, x):
    return layout.tpu(x.rank, offsets=(None, None))

  def demands(self, op):
    return [(x, ROWS) for x in (*op.operands, op.result)] if isinstance(op, ops.Dot) else []

  def can_relayout(self, old, new):
    return self.transposes


def line(number):
  return errors.Location("kernel.py", number)


class InferTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.kernel = ir.Kernel("kernel", line(1))
    self.b = Builder(self.kernel.body, line(1))
    self.x = self.b.load(self.b.alloc(SHAPE, dtypes.F32, "x", ir.Space.VMEM))

  def cast(self, x, to, at):
    self.b.loc = line(at)
    return self.b.value(ops.Annotate(x, layout=to), x.type)

  def infer(self, **options):
    return constraints.infer(self.kernel, Chip(**options))

  def test_default_holds_when_nothing_decides(self):
    y = self.b.apply("exp", self.x)
    self.assertEqual(self.infer().of[y], ROWS)

  def test_cast_reaches_back_through_loops_branches_and_temporaries(self):
    b = self.b

    def step(i, carried):
      return b.if_(b.apply("gt", i, 1), lambda: [b.mul(carried, 2.0)], lambda: [carried])

    (y,) = b.for_(0, 4, [b.load(b.spill(self.x))], step)
    self.cast(y, COLUMNS, 2)
    found = self.infer()
    self.assertEqual((found.of[self.x], found.relayouts), (COLUMNS, ()))

  def test_transpose_and_reduction_move_nothing(self):
    flipped = self.b.transpose(self.cast(self.x, ROWS, 2), (1, 0))
    sums = self.b.reduce("add", flipped, [1])
    found = self.infer()
    self.assertEqual((found.of[flipped], found.relayouts), (COLUMNS, ()))
    self.assertEqual(found.of[sums].lane_dim, 0)

  def test_splat_serves_two_layouts(self):
    ones = self.b.const(1, dtypes.F32, SHAPE)
    for at, wanted in enumerate((ROWS, COLUMNS)):
      self.b.add(self.cast(ones, wanted, at), ones)
    self.assertEmpty(self.infer(transposes=False).relayouts)

  def dot_of_columns(self):
    y = self.cast(self.x, COLUMNS, 2)
    self.b.loc = line(3)
    self.b.dot(y, self.b.const(1, dtypes.F32, SHAPE), dtypes.F32)
    return y

  def test_demand_is_met_by_a_relayout(self):
    y = self.dot_of_columns()
    (paid,) = self.infer().relayouts
    self.assertEqual((paid.value, paid.old, paid.new, paid.location), (y, COLUMNS, ROWS, line(3)))

  def test_demand_that_the_chip_cannot_meet_names_both_lines(self):
    self.dot_of_columns()
    with self.assertRaises(layout.LayoutConflict) as raised:
      self.infer(transposes=False)
    self.assertCountEqual(raised.exception.locations, [line(2), line(3)])


if __name__ == "__main__":
  absltest.main()
