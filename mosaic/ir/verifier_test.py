"""Tests that the verifier takes well-formed kernels and names the fault in others."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.cpu.ops import Nest, Read, Tasks
from smalti.mosaic.ir import errors, ops, verifier
from smalti.mosaic.ir.dtypes import BOOL, F32, I32, I64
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


def _misspell_an_attribute(b, ref, x):
  x.op.chekced = "copy from"


def _grid_inside_tasks(stage):
  def build(b, ref, x):
    with b.inside(ir.Region([ir.Value(ir.Tile((), I64))])) as task, b.grid([2]):
      pass
    b.op(Tasks(b.index(4), task))
    b.kernel.stage = stage

  return build


def _only_scalars(b):
  b.region.ops.pop()
  b.kernel.stage = ir.Stage.NESTS


def _read_outside_a_nest(b, ref, x):
  _only_scalars(b)
  b.value(Read(ref), ir.Tile((), F32))


def _read_of_another_shape(b, ref, x):
  _only_scalars(b)
  with b.inside(ir.Region()) as body:
    b.value(Read(ref), ir.Tile((), F32))
  b.op(Nest((8, 4), body))


def _keep_a_tile(b, ref, x):
  b.kernel.stage = ir.Stage.NESTS


# Each gets a builder, a ref like `_TILE`, and what that holds.
_FAULTS = {
  "unknown_op": (lambda b, ref, x: b.op(ops.Access(ref)), "Access.* is no operation"),
  "misspelt_attribute": (_misspell_an_attribute, "load.* `chekced`, which it does not declare"),
  "wait_without_operands": (
    lambda b, ref, x: b.op(ops.SemaphoreWait(None, None, None)),
    "semaphore_wait.* lacks an operand",
  ),
  "grid_inside_tasks": (_grid_inside_tasks(ir.Stage.TILES), "grid.* not legal at the stage TILES"),
  "tasks_around_a_grid": (_grid_inside_tasks(ir.Stage.GRID), "tasks.* not legal at the stage GRID"),
  "late_tile": (_keep_a_tile, "load.* makes a tile at the stage NESTS"),
  "message_without_values": (
    lambda b, ref, x: b.check(b.unknown(BOOL), "index {}"),
    "check.* not one value for each field",
  ),
  "escaped_value": (_escape_from_a_loop, "store.* not defined before it"),
  "early_use": (_use_before_definition, "store.* not defined before it"),
  "foreign_yield": (_yield_from_the_other_branch, "if.* out of scope"),
  "defined_twice": (lambda b, ref, x: b.region.ops.append(x.op), "load.* defined elsewhere"),
  "read_outside": (_read_outside_a_nest, "read.* cannot stand in the kernel itself"),
  "read_of_another_shape": (_read_of_another_shape, r"read.* cannot stand in nest.*shape=\(8, 4\)"),
}
_MISFITS = {
  "add": lambda b, ref, x: b.value(ops.Elementwise("add", [x, b.const(1, F32)]), _TILE),
  "mul": lambda b, ref, x: b.value(ops.Elementwise("mul", [x, b.convert(x, I32)]), _TILE),
  "neg": lambda b, ref, x: b.value(ops.Elementwise("neg", []), _TILE),
  "load": lambda b, ref, x: b.value(ops.Load(x), _TILE),
  "store": lambda b, ref, x: b.store(ref, x, b.apply("lt", b.at(x, 0), 0.0)),
  "broadcast": lambda b, ref, x: b.broadcast(x, (8, 8)),
  "reshape": lambda b, ref, x: b.reshape(x, (5, 6)),
  "transpose": lambda b, ref, x: b.value(ops.Transpose(x, (1, 0)), _TILE),
  "semaphore_signal": lambda b, ref, x: b.op(ops.SemaphoreSignal(ref, b.index(1))),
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

  def test_an_operation_cannot_be_made_without_its_operands_or_with_other_attributes(self):
    with self.assertRaisesRegex(TypeError, "missing 3 required"):
      ops.SemaphoreWait()
    with self.assertRaisesRegex(TypeError, "spcae"):
      ops.Alloc(spcae=ir.Space.VMEM)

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
