"""What the planner chooses, as `plan` reports it."""

import inspect
import pathlib
import re
import runpy
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.sharding import AbstractMesh

from smalti.xla_spmd import api
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.partition_test_util import check, ramp

X = P("x")


def next_line():
  return inspect.currentframe().f_back.f_lineno + 1


def kinds(plan):
  return [collective.kind for collective in plan.collectives]


class PlanTest(parameterized.TestCase):
  def plan(self, fn, shapes, in_specs, out_specs=None, mesh=(4, 4)):
    f = api.Partitioned(
      fn, mesh=AbstractMesh(mesh, ("x", "y")), in_specs=in_specs, out_specs=out_specs
    )
    return f.plan(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))

  @parameterized.parameters(
    (P(), P("x", "y"), []),
    (P("x"), P(("x", "y")), []),
    (P("x"), P("y"), ["collective-permute"]),
    (P(("x", "y")), P(("y", "x")), ["collective-permute"]),
    (P("x"), P(None, "x"), ["all-to-all"]),
    (P("x", "y"), P("x"), ["all-gather"]),
  )
  def test_reshards(self, source, target, expected):
    self.assertEqual(kinds(self.plan(jnp.sin, [(64, 64)], source, target)), expected)

  @parameterized.parameters((P(), "all-reduce"), (X, "reduce-scatter"))
  def test_contraction(self, result, expected):
    plan = self.plan(jnp.dot, [(64, 64)] * 2, (P(None, "x"), X), result)
    self.assertEqual(kinds(plan), [expected])

  def test_the_smaller_operand_moves(self):
    plan = self.plan(jnp.dot, [(4096, 64), (64, 64)], (X, X))
    self.assertEqual([(c.kind, c.bytes) for c in plan.collectives], [("all-gather", 16 * 64 * 4)])

  def test_a_conflict_is_settled_in_favour_of_the_consumers(self):
    plan = self.plan(lambda x: jnp.sin(x.T + x) * 2, [(64, 64)], X, X)
    self.assertEqual(kinds(plan), ["all-to-all"])

  def test_shardings_propagate_backward(self):
    plan = self.plan(lambda: jnp.sin(jnp.ones((1024, 1024))).T, [], (), P("x", "y"))
    self.assertLessEqual(plan.peak_bytes, 3 * plan.result_bytes)
    self.assertEqual(plan.result_bytes, 1024 * 1024 * 4 // 16)

  def test_what_can_be_computed_whole_is_not_gathered(self):
    def fn(x, bias):
      shared = jnp.exp(bias)
      return x + shared, shared

    self.assertEmpty(self.plan(fn, [(64,), (64,)], (X, P()), (X, P())).collectives)

  @parameterized.parameters(P(None, "y"), P(P.UNCONSTRAINED, "y"))
  def test_constraints(self, *entries):
    spec = P(*entries)
    plan = self.plan(lambda x: lax.with_sharding_constraint(x, spec) + 1, [(7, 9)], X)
    self.assertEqual(plan.out_specs, P(None if entries[0] is None else "x", "y"))

  def test_what_a_loop_only_reads_is_resharded_once(self):
    def fn(x, w):
      return lax.fori_loop(0, 9, lambda _, x: x @ w / 99, x)

    f = check(fn, (4,), (ramp(256, 8), ramp(8, 8)), (X, X), gathers=True)
    before, _, loop = f.lower(ramp(256, 8), ramp(8, 8)).as_text().partition("stablehlo.while")
    self.assertIn("all_gather", before)
    self.assertNotIn("all_gather", loop)

  def test_padding_is_masked_once_and_only_where_it_is_seen(self):
    def masks(fn):
      f = api.Partitioned(fn, mesh=devices.mesh(4), in_specs=X)
      return f.lower(ramp(7, 3)).as_text().count("stablehlo.select")

    self.assertEqual(masks(lambda x: jnp.exp(x).sum(1)), 0)
    self.assertEqual(masks(lambda x: jnp.tensordot(x, x, (0, 0)) + x.sum(0)), 1)

  def test_text_gives_bytes_lines_and_memory(self):
    line = next_line()
    fn = lambda x: jnp.roll(x, 2, 0).sum(0)
    text = str(self.plan(fn, [(40, 3)], X))
    self.assertRegex(text, rf"collective-permute +over x +24 bytes .*report_test.py:{line}\b")
    self.assertRegex(text, rf"all-reduce +over x +12 bytes +reduce_sum .*report_test.py:{line}\b")
    self.assertIn("memory for each device: 120 bytes of arguments", text)

  def test_what_costs_most_comes_first(self):
    def fn(small, large, x):
      looped = lax.fori_loop(0, 100, lambda _, x: x - x.sum(0), x)
      return small.sum(0), large.sum(0), looped

    plan = self.plan(fn, [(8, 2), (8, 50), (8, 3)], X)
    self.assertEqual([(c.bytes, c.times) for c in plan.collectives], [(12, 100), (200, 1), (8, 1)])
    self.assertRegex(str(plan).splitlines()[1], "all-reduce +over x +1200 bytes +in 100 ")

  def test_an_installed_library_is_not_cited(self):
    site = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    for folder, name, text in [
      ("layers", "norm.py", "def total(x):\n  return x.sum()\n"),
      ("layers-1.0.dist-info", "RECORD", "layers/norm.py,,\n"),
    ]:
      (site / folder).mkdir()
      (site / folder / name).write_text(text)
    total = runpy.run_path(str(site / "layers/norm.py"))["total"]
    line = next_line()
    fn = lambda x: total(x) + jax.jit(total)(x * 2)
    cited = {(c.file, c.line) for c in self.plan(fn, [(8,)], X).collectives}
    self.assertEqual(cited, {(fn.__code__.co_filename, line)})

  def test_a_replicated_op_is_noted_if_its_operand_is_computed(self):
    with self.assertWarnsRegex(UserWarning, "cholesky is replicated over 'x'"):
      self.plan(lambda x: lax.linalg.cholesky(x + 1, symmetrize_input=False), [(8, 8)], X, P())

  def test_collectives_are_those_of_the_lowered_program(self):
    def fn(x):
      return jnp.sort(x, 0), jnp.cumsum(x, 0), x.argmax(0), x.prod(0), x[::-1].T.reshape(-1)

    f = api.Partitioned(fn, mesh=devices.mesh(3), in_specs=X)
    found = re.findall(
      r"stablehlo\.(all_\w+|collective_\w+|reduce_sc\w+)", f.lower(ramp(7, 4)).as_text()
    )
    self.assertCountEqual(kinds(f.plan(ramp(7, 4))), [name.replace("_", "-") for name in found])

  def test_an_op_without_a_rule_is_replicated_with_a_warning(self):
    line = next_line()
    fn = lambda x: lax.ragged_dot(x, jnp.ones((2, 3, 4)), jnp.array([3, 4]))
    with self.assertWarnsRegex(
      UserWarning, rf"report_test.py:{line}: ragged_dot_general .* no .*rule"
    ):
      f = check(fn, (2,), [ramp(7, 3)], X, gathers=True)
    self.assertIn("ragged_dot_general is replicated over 'x'", str(f.plan(ramp(7, 3))))

  def test_lowers_without_devices(self):
    f = api.Partitioned(jax.nn.softmax, mesh=AbstractMesh((1024,), ("x",)), in_specs=X)
    lowered = f.lower(jax.ShapeDtypeStruct((50257,), np.float32))
    self.assertIsInstance(lowered, jax.stages.Lowered)
    self.assertIn("num_partitions = 1024", lowered.as_text())
    with self.assertRaisesRegex(ValueError, "no devices to run on"):
      f(ramp(50257))


if __name__ == "__main__":
  absltest.main()
