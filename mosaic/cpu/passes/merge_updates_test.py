"""Tests which updates of one buffer become one nest."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder


def _nothing(b, total, factors, other):
  pass


def _write_elsewhere(b, total, factors, other):
  b.fill(other)


def _read_the_total(b, total, factors, other):
  b.store(other, b.load(total))


def _write_the_factors(b, total, factors, other):
  b.fill(factors)


def _write_a_row(b, total, factors, other):
  b.fill(b.at(total, 0))


def _may_fail(b, total, factors, other):
  b.check(b.apply("gt", b.load(b.at(other, 0, 0)), 0), "it is not positive")


class MergeUpdatesTest(parameterized.TestCase):
  def writes(self, between, transposed=False):
    b = KernelBuilder()
    total, factors, other = (b.operand(name, 8, 8) for name in ("total", "factors", "other"))
    b.store(total, b.mul(b.load(total), b.load(factors)))
    between(b, total, factors, other)
    b.store(total, b.add(b.transpose(b.load(total), (1, 0) if transposed else (0, 1)), 1))
    b.run_through("merge_updates")
    return sum(op.ref is total for op in b.find("write"))

  @parameterized.parameters(
    (_nothing, 1),
    (_write_elsewhere, 1),
    (_read_the_total, 2),
    (_write_the_factors, 2),
    (_write_a_row, 2),
    (_may_fail, 2),
  )
  def test_what_may_come_between(self, between, writes):
    self.assertEqual(self.writes(between), writes)

  def test_a_read_of_other_elements_needs_the_first_update_stored(self):
    self.assertEqual(self.writes(_nothing, transposed=True), 2)


if __name__ == "__main__":
  absltest.main()
