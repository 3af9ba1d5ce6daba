"""Tests which buffers may be given other strides than row-major ones."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir_test_util import KernelBuilder

# What is done with a buffer whose rows are worth padding, and whether that counts on its strides.
_USES = {
  "filled": (lambda b, ref: None, False),
  "regrouped": (lambda b, ref: b.fill(b.regroup(ref, (2048,))), True),
  "reinterpreted": (
    lambda b, ref: b.fill(b.value(ops.Reinterpret(ref), ir.Ref((8, 512), dtypes.BF16))),
    True,
  ),
  "copied": (lambda b, ref: b.copy(b.operand("o", 8, 256), ref, ref.shape), True),
  "probed": (lambda b, ref: b.op(ops.Probe("f", [ref])), True),
}


class InferLayoutsTest(parameterized.TestCase):
  @parameterized.named_parameters((name, *use) for name, use in _USES.items())
  def test_buffer_that_is(self, use, stays_dense):
    b = KernelBuilder()
    ref = b.scratch("buffer", 8, 256)
    b.store(ref, b.load(b.operand("x", 8, 256)))
    use(b, ref)
    b.run_through("infer_layouts")
    self.assertEqual(memory.strides(ref) == (256, 1), stays_dense)


if __name__ == "__main__":
  absltest.main()
