"""Tests that a tiled operand costs no buffer."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder


class SinkReshapesTest(parameterized.TestCase):
  @parameterized.named_parameters(("long_rows", 128, (8, 4, 128)), ("short_rows", 8, (8, 32)))
  def test_shape_of_the_work(self, width, want):
    b = KernelBuilder()
    repeated = b.broadcast(b.load(b.operand("m", 8, width)), (8, 4, width), [0, 2])
    x = b.load(b.operand("x", 8, 4 * width))
    b.store(b.operand("o", *x.shape), b.apply("exp", b.sub(x, b.reshape(repeated, x.shape))))
    b.run_through("sink_reshapes")
    (exp,), (store,) = b.find("exp"), b.find("store")
    self.assertEqual((exp.result.shape, store.ref.shape), (want, want))


if __name__ == "__main__":
  absltest.main()
