"""Tests which products are computed inside the nest that reads them."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder


def _scaled(b, product):
  b.store(b.o, b.mul(product, b.load(b.scale)))


def _after_other_work(b, product):
  b.fill(b.scale)
  _scaled(b, product)


def _after_its_operand_changes(b, product):
  b.fill(b.x)
  _scaled(b, product)


def _into_its_operand(b, product):
  b.store(b.x, b.mul(product, 2))


def _used_twice(b, product):
  _scaled(b, product)
  b.store(b.scale, b.mul(product, 2))


def _transposed(b, product):
  _scaled(b, b.transpose(product, (1, 0)))


def _beside_a_transpose(b, product):
  b.store(b.o, b.mul(product, b.transpose(b.load(b.scale), (1, 0))))


def _reduced(b, product):
  b.store(b.at(b.o, 0), b.reduce("max", product, [1]))


def _long(b, product):
  b.store(b.o, b.apply("tanh", product))


class FuseEpiloguesTest(parameterized.TestCase):
  @parameterized.parameters(
    (_scaled, True),
    (_after_other_work, True),
    (_after_its_operand_changes, False),
    (_into_its_operand, False),
    (_used_twice, False),
    (_transposed, False),
    (_beside_a_transpose, False),
    (_reduced, False),
    (_long, False),
  )
  def test_uses(self, use, is_fused):
    b = KernelBuilder()
    b.x, b.w, b.scale, b.o = (b.operand(name, 32, 32) for name in ("x", "w", "scale", "o"))
    use(b, b.dot(b.load(b.x), b.load(b.w), b.x.dtype))
    b.run_through("allocate")
    counts = len(b.find("dot_element")), len(b.find("matmul"))
    self.assertEqual(counts, (1, 0) if is_fused else (0, 1))
    if is_fused:
      self.assertEqual(b.kernel.arena_bytes, 32 * 32 * 4)  # For the panels alone.


if __name__ == "__main__":
  absltest.main()
