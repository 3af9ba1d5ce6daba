"""Tests that the driver catches a rule that returns the wrong thing, and names it."""

import inspect
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, errors, ops, verifier
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import all_rules, lowering, refs  # noqa: F401
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Semantics

_X = jax.ShapeDtypeStruct((4, 8), jnp.float32)


def _lower(function, dialect=lowering.COMMON):
  return _lower_jaxpr(jax.make_jaxpr(function)(_X), dialect)


def _lower_jaxpr(jaxpr, dialect=lowering.COMMON):
  kernel = ir.Kernel("example", errors.UNKNOWN)
  b = Builder(kernel.body)
  ctx = lowering.Context(b, Interface(kernel, [], [], {}, Semantics()), dialect)
  results = ctx.lower(jaxpr, b.load(b.alloc(_X.shape, dtypes.F32)))
  verifier.verify(kernel)
  return results


def _negate(x):
  return lax.neg(x)


def _halve(x):
  return lax.split(x, (2, 2))


def _half(ctx, x):
  return ctx.b.slice_dim(x, 0, 0, 2)


# What a bad rule for a primitive of one result does, and the complaint.
_SINGLE = {
  "operation": (
    lambda ctx, x: ctx.b.op(ops.Annotate(x), x.type),
    "the operation `annotate` in place of",
  ),
  "nothing": (lambda ctx, x: None, "a NoneType in place of a value"),
  "list": (lambda ctx, x: [x], "a list in place of a value"),
  "number": (lambda ctx, x: 0.0, "a float in place of a value"),
  "ir_ref": (lambda ctx, x: ctx.b.spill(x), "a ref<f32[4,8]> in place of a value"),
  "ref": (lambda ctx, x: refs.Strided(ctx.b.spill(x)), "a Strided in place of a value"),
  "shape": (lambda ctx, x: ctx.b.transpose(x, (1, 0)), "the shape (8, 4) in place of (4, 8)"),
  "scalar": (lambda ctx, x: ctx.b.const(0, x.dtype), "the shape () in place of (4, 8)"),
  "dtype": (lambda ctx, x: ctx.b.convert(x, dtypes.BF16), "the dtype bf16 in place of f32"),
}
_MULTIPLE = {
  "too_few": (lambda ctx, x: [_half(ctx, x)], "1 results in place of 2"),
  "too_many": (lambda ctx, x: [_half(ctx, x)] * 3, "3 results in place of 2"),
  "bare_value": (_half, "a f32[2,8] in place of a sequence"),
  "operation": (lambda ctx, x: _half(ctx, x).op, "the operation `slice` in place of a sequence"),
  "second_shape": (lambda ctx, x: [_half(ctx, x), x], "the shape (4, 8) in place of (2, 8)"),
}


class DriverTest(parameterized.TestCase):
  def assertCaught(self, function, primitive, body, complaint):
    def careless(ctx, x, **_):
      return body(ctx, x)

    with (
      mock.patch.dict(lowering.RULES[lowering.COMMON], {primitive: careless}),
      self.assertRaises(errors.CompilerBug) as raised,
    ):
      _lower(function)
    message = str(raised.exception)
    self.assertStartsWith(message, f"The rule `careless` for `{primitive}` returned {complaint}")
    self.assertIn(f"{__file__}:{inspect.getsourcelines(function)[1] + 1}", message)

  @parameterized.named_parameters((name, *case) for name, case in _SINGLE.items())
  def test_one_result(self, body, complaint):
    self.assertCaught(_negate, "neg", body, complaint)

  @parameterized.named_parameters((name, *case) for name, case in _MULTIPLE.items())
  def test_several_results(self, body, complaint):
    self.assertCaught(_halve, "split", body, complaint)

  def test_the_broadcast_of_a_scalar_is_a_value(self):
    def spread(x):
      return lax.broadcast_in_dim(x.sum(), (8, 128), ())

    def careless(ctx, x):
      return ctx.b.op(ops.Broadcast(x, ()), ctx.out)

    (result,) = _lower(spread)
    self.assertEqual(
      (result.type, result.op.mnemonic), (ir.Tile((8, 128), dtypes.F32), "broadcast")
    )
    self.assertCaught(spread, "broadcast_in_dim", careless, "the operation `broadcast` in place of")

  def test_a_dialects_rule_goes_before_the_common_one(self):
    with mock.patch.dict(lowering.RULES, example={"neg": lambda ctx, x: ctx.b.apply("abs", x)}):
      self.assertEqual(_lower(_negate, dialect="example")[0].op.kind, "abs")
      self.assertEqual(_lower(_negate)[0].op.kind, "neg")

  def test_a_primitive_cannot_have_two_rules(self):
    with self.assertRaisesRegex(errors.CompilerBug, "`neg` has two common rules"):
      lowering.rule("neg")(_half)


def _with_parameters(function, **extra):
  """`function`'s one equation, as a release of JAX with other parameters would make it."""
  jaxpr = jax.make_jaxpr(function)(_X).jaxpr
  (eqn,) = jaxpr.eqns
  return jaxpr.replace(eqns=[eqn.replace(params={**eqn.params, **extra})])


class ParametersTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(mock.patch.dict(lowering.RULES, example={}))

  @parameterized.parameters(lax.exp, jax.jit(lax.exp), lax.asin, lax.cumsum, jax.checkpoint(abs))
  def test_a_parameter_that_no_rule_names_is_refused(self, function):
    with self.assertRaisesRegex(errors.UnsupportedError, "does not know the parameter `saturate`"):
      _lower_jaxpr(_with_parameters(function, saturate=True))

  def test_a_rule_gets_only_what_it_uses(self):
    seen = []

    @lowering.rule("neg", dialect="example", takes="c", ignores="d e", assumes={"f": 0})
    def negate(ctx, x, *, a, b="absent", **rest):
      seen.append((a, b, rest))
      return x

    _lower_jaxpr(_with_parameters(_negate, a=1, c=3, d=4, f=0), "example")
    self.assertEqual(seen, [(1, "absent", {"c": 3})])
    with self.assertRaisesRegex(
      errors.UnsupportedError, r"lowering_test.py:.*`f` must be 0, not 6"
    ):
      _lower_jaxpr(_with_parameters(_negate, a=1, f=6), "example")
    with self.assertRaisesRegex(errors.UnsupportedError, "no parameter `a`"):
      _lower_jaxpr(_with_parameters(_negate), "example")

  def test_a_rule_cannot_take_any_parameter(self):
    with self.assertRaisesRegex(errors.CompilerBug, "would take any parameter"):
      lowering.rule("neg", dialect="example", ignores="a")(lambda ctx, x, **_: x)


if __name__ == "__main__":
  absltest.main()
