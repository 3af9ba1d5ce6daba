"""A loop is split across its steps where they are independent, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax

from smalti.xla_spmd.partition_test_util import check, ramp

X, COLUMNS = P("x"), P(None, "x")
ROWS = 7


def put(y, row, i, axis=0):
  return lax.dynamic_update_index_in_dim(y, row, i, axis)


def by_rows(x):
  return lax.map(jnp.cumsum, x)


def counted(step, first=0):
  return lambda x: lax.fori_loop(first, first + ROWS, lambda i, y: step(i, x, y), x + 1)


def with_stride(stride):
  def step(carry, row):
    i, y = carry
    return (i + stride, put(y, y[i] + row, i)), y[i].sum()

  return lambda x: lax.scan(step, (0, x), x)


class AcrossStepsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("computed_operand", lambda x: by_rows(x + 1)),
    ("one_after_another", lambda x: by_rows(by_rows(x) * 2)),
    ("counted", counted(lambda i, x, y: put(y, x[i].cumsum() * i, i))),
    ("counted_in_place", counted(lambda i, x, y: put(put(y, y[i] * 2, i), y[i] + x[i], i))),
    ("counted_from_two", counted(lambda i, x, y: put(y, x[i - 2] * i, i - 2), first=2)),
    ("part_of_a_row", counted(lambda i, x, y: lax.dynamic_update_slice(y, x[i][None, 5:], (i, 1)))),
    ("counted_and_scanned", with_stride(1)),
  )
  def test_needs_no_communication(self, fn):
    x = ramp(ROWS, ROWS)
    self.assertEmpty(check(fn, (3,), [x], X).plan(x).collectives)

  def test_along_the_second_dimension(self):
    fn, x = counted(lambda i, x, y: put(y, x[:, i].cumsum(), i, 1)), ramp(ROWS, ROWS)
    self.assertEmpty(check(fn, (3,), [x], COLUMNS).plan(x).collectives)

  def test_each_call_of_a_function_is_judged_alone(self):
    shared, x = jax.jit(by_rows), ramp(ROWS, 4)
    check(lambda x, y: (shared(x), shared(y)), (3,), (x, x), (X, COLUMNS))

  def test_a_loop_that_is_traced_anew_for_each_plan(self):
    fn = jax.vmap(lambda x: lax.while_loop(lambda x: x.max() < 99, by_rows, x))
    check(fn, (3,), [ramp(2, ROWS, 4)], COLUMNS)


class StepByStepTest(parameterized.TestCase):
  """Each is one small change from a loop that is split, and would then give a wrong answer."""

  @parameterized.named_parameters(
    ("reads_the_row_before", counted(lambda i, x, y: put(y, y[i - 1] + x[i], i))),
    ("writes_the_next_row", counted(lambda i, x, y: put(y, y[i] + x[i], i + 1))),
    ("reads_everything", counted(lambda i, x, y: put(y, x[i] + y.max(), i))),
    ("changes_everything", counted(lambda i, x, y: put(y, x[i], i) * 2)),
    ("two_rows", counted(lambda i, x, y: put(y, lax.dynamic_slice_in_dim(y, i, 2).sum(0), i))),
    ("starts_at_one", counted(lambda i, x, y: put(y, y[i] + x[i], i), first=1)),
  )
  def test_agrees_with_one_device(self, fn):
    check(fn, (3,), [ramp(ROWS, ROWS)], X)

  def test_reads_a_column_and_writes_a_row(self):
    fn = counted(lambda i, x, y: put(y, y[:, i] + x[i], i))
    check(fn, (3,), [ramp(ROWS, ROWS)], X, gathers=True)

  def test_a_counter_that_skips(self):
    check(with_stride(2), (3,), [ramp(ROWS, 2)], X, gathers=True)

  def test_carries_that_change_places(self):
    def fn(x):
      return lax.fori_loop(0, ROWS, lambda i, c: (put(c[1], c[1][i] * 2, i), c[0]), (x, -x))

    check(fn, (3,), [ramp(ROWS, 2, dtype=np.int32)], X)


if __name__ == "__main__":
  absltest.main()
