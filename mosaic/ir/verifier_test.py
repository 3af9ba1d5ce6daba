"""Tests that the verifier takes well-formed kernels and names the fault in others."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.ir import errors, verifier
from smalti.mosaic.ir.dtypes import BOOL, F32, I32
from smalti.mosaic.ir_test_util import KernelBuilder

_TILE = ir.Tile((4, 8), F32)


def _escape_from_a_loop(b, ref, x):
  with b.loop(3):
    inner = b.load(ref)
  b.store(ref, inner)


def _use_before_definition(b, ref, x):
  b.store(ref, b.load(ref))
  b.region.ops[-2:] = b.region.ops[:-3:-1]


def _yield_from_the_other_branch(b, ref, x):
  loaded = []
  b.if_(b.unknown(BOOL), lambda: loaded.append(b.load(ref)) or loaded, lambda: loaded)


def _read_of_another_shape(b, ref, x):
  with b.inside(ir.Region()) as body:
    b.value("read", [ref], ir.Tile((), F32))
  b.op("nest", [], [], [body], shape=(8, 4))


# Each gets a builder, a ref like `_TILE`, and what that holds.
_FAULTS = {
  "unknown_op": (lambda b, ref, x: b.op("frobnicate"), "frobnicate.* is no operation"),
  "escaped_value": (_escape_from_a_loop, "store.* not defined before it"),
  "early_use": (_use_before_definition, "store.* not defined before it"),
  "foreign_yield": (_yield_from_the_other_branch, "if.* out of scope"),
  "defined_twice": (lambda b, ref, x: b.region.ops.append(x.op), "load.* defined elsewhere"),
  "read_outside": (lambda b, ref, x: b.value("read", [ref], ir.Tile((), F32)), "outside a nest"),
  "read_of_another_shape": (_read_of_another_shape, r"nest's shape \(8, 4\)"),
}
_MISFITS = {
  "add": lambda b, ref, x: b.value("add", [x, b.const(1, F32)], _TILE),
  "mul": lambda b, ref, x: b.value("mul", [x, b.convert(x, I32)], _TILE),
  "neg": lambda b, ref, x: b.value("neg", [], _TILE),
  "load": lambda b, ref, x: b.value("load", [x], _TILE),
  "store": lambda b, ref, x: b.store(ref, x, b.apply("lt", b.at(x, 0), 0.0)),
  "broadcast": lambda b, ref, x: b.broadcast(x, (8, 8)),
  "reshape": lambda b, ref, x: b.reshape(x, (5, 6)),
  "transpose": lambda b, ref, x: b.value("transpose", [x], _TILE),
  "concatenate": lambda b, ref, x: b.concatenate([x, b.transpose(x, (1, 0))], 0),
  "reduce": lambda b, ref, x: b.reduce("mean", x, [0]),
  "dot": lambda b, ref, x: b.dot(x, x, F32),
  "view": lambda b, ref, x: b.slice(ref, [1], (2, 8)),
  "if": lambda b, ref, x: b.if_(b.unknown(BOOL), lambda: [x], lambda: [b.at(x, 0)]),
  "for": lambda b, ref, x: b.for_(0, 3, [x], lambda i, carried: [i]),
}


def _kernel(build):
  b = KernelBuilder()
  ref = b.operand("x", 4, 8)
  build(b, ref, b.load(ref))
  return b.kernel


class VerifierTest(parameterized.TestCase):
  def test_inner_regions_may_use_outer_values(self):
    def build(b, ref, x):
      b.store(ref, *b.for_(0, 3, [x], lambda i, total: [b.add(total, x)]))

    self.assertIsNone(verifier.verify(_kernel(build)))

  @parameterized.named_parameters((name, *case) for name, case in _FAULTS.items())
  def test_names_the_fault(self, build, complaint):
    with self.assertRaisesRegex(errors.CompilerBug, complaint):
      verifier.verify(_kernel(build))

  @parameterized.named_parameters((name, name) for name in _MISFITS)
  def test_names_the_op_whose_types_do_not_fit(self, name):
    with self.assertRaisesRegex(errors.CompilerBug, rf"^{name}\(.* from model.py:12 does not fit"):
      verifier.verify(_kernel(_MISFITS[name]))


if __name__ == "__main__":
  absltest.main()
