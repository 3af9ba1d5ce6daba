"""Which uses of a semaphore leave the steps of a grid independent."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, errors, ops
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.passes import schedule_grid


class _Step:
  """Builds a step from nested tuples. 'i' is the step, 'j' a loop's counter, 'n' and 'm' data."""

  def __init__(self, b, semaphores, names):
    self.b, self.semaphores, self.names = b, semaphores, names

  def value(self, x):
    return self.names[x] if isinstance(x, str) else self.b.index(x)

  def run(self, *actions):
    for name, *arguments in actions:
      getattr(self, name)(*arguments)

  def _add(self, kind, cell, *amounts):
    operands = [self.b.at(self.semaphores, self.value(cell)), *map(self.value, amounts)]
    self.b.op(kind(*operands))

  def signal(self, cell, amount):
    self._add(ops.SemaphoreSignal, cell, amount)

  def wait(self, cell, amount):
    self._add(ops.SemaphoreWait, cell, amount, amount)

  def read(self, cell):
    self._add(ops.SemaphoreRead, cell)

  def when(self, condition, *actions):
    with self.b.when(self.value(condition)):
      self.run(*actions)

  def loop(self, count, *actions):
    with self.b.loop(self.value(count)) as self.names["j"]:
      self.run(*actions)


def _is_independent(*actions, **attrs):
  kernel = ir.Kernel("kernel", errors.UNKNOWN)
  b = Builder(kernel.body)
  semaphores = b.value(
    ops.Alloc(name="sems", space=ir.Space.SEMAPHORE, **attrs), ir.Ref((4,), dtypes.I64)
  )
  n, m = (b.load(b.alloc((), dtypes.I64)) for _ in range(2))
  with b.grid([4]) as (i,):
    names = {"i": i, "n": n, "m": m, "first": b.apply("eq", i, 0), "last": b.apply("eq", i, 3)}
    _Step(b, semaphores, names).run(*actions)
  schedule_grid.run(kernel)
  return kernel.body.ops[-1].independent == (True,)


class CarriedSemaphoresTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("pair", ("signal", "i", "n"), ("wait", "i", "n")),
    ("one_wait_for_two", ("signal", 0, 8), ("signal", 0, 4), ("wait", 0, 12)),
    ("one_wait_for_a_loop", ("loop", 3, ("signal", 0, 8)), ("wait", 0, 24)),
    ("two_loops", ("loop", "n", ("signal", "j", 8)), ("loop", "n", ("wait", "j", 8))),
    ("two_branches", ("when", "first", ("signal", 0, 8)), ("when", "first", ("wait", 0, 8))),
  )
  def test_balanced(self, *actions):
    self.assertTrue(_is_independent(*actions))

  @parameterized.named_parameters(
    ("other_cell", ("signal", "i", 8), ("wait", "n", 8)),
    ("other_amount", ("signal", 0, "n"), ("wait", 0, "m")),
    ("other_branch", ("when", "first", ("signal", 0, 8)), ("when", "last", ("wait", 0, 8))),
    ("one_branch", ("when", "first", ("signal", 0, 8)), ("wait", 0, 8)),
    ("other_trips", ("loop", "n", ("signal", "j", 8)), ("loop", "m", ("wait", "j", 8))),
    ("loop_over_cells", ("loop", 3, ("signal", "j", 8)), ("wait", 0, 24)),
    ("loop_left_over", ("loop", 3, ("signal", 0, 8)), ("wait", 0, 8)),
    ("read", ("signal", 0, 8), ("read", 0), ("wait", 0, 8)),
  )
  def test_carried(self, *actions):
    self.assertFalse(_is_independent(*actions))

  def test_semaphore_that_outlives_the_call(self):
    self.assertFalse(_is_independent(("signal", 0, 8), ("wait", 0, 8), outlives_call=True))


if __name__ == "__main__":
  absltest.main()
