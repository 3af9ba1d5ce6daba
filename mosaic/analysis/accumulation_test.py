"""Tests which kernels are proved only to accumulate."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.analysis import accumulation
from smalti.mosaic.ir import builder, ops
from smalti.mosaic.ir_test_util import KernelBuilder


def _add(b, total, x):
  return b.add(total, x)


def _add_to_a_running_maximum(b, total, x):
  """Only the second trip stores a sum that is made of a maximum."""
  zero, two = b.index(0), b.index(2)
  with b.inside(ir.Region([builder.counter(zero, two), ir.Value(total.type)])) as body:
    b.store(total.op.ref, b.add(body.args[1], x))
    body.yields = [b.apply("max", body.args[1], x)]
  b.op(ops.For(zero, two, [total], body), total.type)
  return b.load(total.op.ref)


def _find(update=_add, finish=lambda b, total: total, started_by=(1, 2)):
  """In a grid of three axes, of which only the first moves the output."""
  b = KernelBuilder()
  x, o, total = b.operand("x", 8), b.operand("o", 32), b.scratch("total", 8)
  with b.grid([4, 3, 2]) as ids:
    out = b.block(o, (8,), ids[0], output=True)
    with b.when(b.all([b.apply("eq", ids[axis], 0) for axis in started_by])):
      b.fill(total)
    b.store(total, update(b, b.load(total), b.load(x)))
    with b.when(b.apply("eq", ids[2], 1)):
      b.store(out, finish(b, b.load(total)))
  found = accumulation.find(*b.find("grid"))
  return found and (found.axes, found.kind, found.accumulators == {o: total})


class AccumulationTest(parameterized.TestCase):
  @parameterized.parameters(("add", "add"), ("sub", "add"), ("max", "max"), ("min", "min"))
  def test_over_two_axes(self, operation, kind):
    self.assertEqual(_find(lambda b, *xs: b.apply(operation, *xs)), ((1, 2), kind, True))

  @parameterized.named_parameters(
    ("started_in_each_row", {"started_by": (2,)}),
    ("started_once", {"started_by": (0, 1, 2)}),
    ("doubled", {"update": lambda b, total, _: b.add(total, total)}),
    ("scaled", {"update": lambda b, total, x: b.mul(total, x)}),
    ("overwritten", {"update": lambda b, _, x: x}),
    ("mixed_in_a_loop", {"update": _add_to_a_running_maximum}),
    ("finished", {"finish": lambda b, total: b.add(total, 1.0)}),
  )
  def test_anything_more_is_refused(self, options):
    self.assertIsNone(_find(**options))


if __name__ == "__main__":
  absltest.main()
