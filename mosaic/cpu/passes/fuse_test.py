"""Tests what fusion stores. Whether fused code is right is the fuzzer's to say."""

from unittest import mock

from absl.testing import absltest, parameterized

from smalti.mosaic.cpu.passes import roll_loops
from smalti.mosaic.ir.dtypes import BOOL, F32
from smalti.mosaic.ir_test_util import KernelBuilder


def _chain(b, x, o):
  mask = b.apply("lt", b.iota(o.shape, 1), 9)
  row = b.load(b.at(x, 3))
  b.store(o, b.select(mask, b.apply("exp", b.add(b.transpose(b.load(x), (1, 0)), row)), 0.0))


def _load_before_a_write(b, x, o):
  old = b.load(x)
  b.fill(x)
  b.store(o, old)


def _load_before_a_spin_wait(b, x, o):
  old, flag = b.load(x), b.operand("flag", dtype=BOOL)
  b.while_([], lambda: [b.load(flag)], lambda: [])  # Whoever clears the flag may have written x.
  b.store(o, old)


def _costly_in_a_loop(b, x, o):
  weights = b.apply("exp", b.load(x))
  with b.loop(3):
    b.store(o, b.mul(b.load(o), weights))


def _used_twice(name):
  def build(b, x, o):
    y = b.apply(name, b.load(x))
    b.store(o, b.add(y, b.transpose(y, (1, 0))))

  return build


# What builds a kernel from two square operands, and how many buffers it needs.
_CASES = {
  "a_chain_of_moves_and_arithmetic": (_chain, 0),
  "an_update_in_place": (lambda b, x, o: b.store(o, b.add(b.load(o), b.load(x))), 0),
  "a_transpose_in_place": (lambda b, x, o: b.store(o, b.transpose(b.load(o), (1, 0))), 1),
  "a_load_before_a_write": (_load_before_a_write, 1),
  "a_load_before_a_spin_wait": (_load_before_a_spin_wait, 1),
  "cheap_work_used_twice": (_used_twice("neg"), 0),
  "costly_work_used_twice": (_used_twice("exp"), 1),
  "costly_work_used_in_a_loop": (_costly_in_a_loop, 1),
}


class FuseTest(parameterized.TestCase):
  @parameterized.named_parameters((name, *case) for name, case in _CASES.items())
  def test_buffers_for(self, build, count):
    b = KernelBuilder()
    build(b, b.operand("x", 32, 32), b.operand("o", 32, 32))
    b.run_through("fuse")
    self.assertLen(b.find("alloc"), count)

  def test_a_dot_accumulates_in_place(self):
    b = KernelBuilder()
    x, y, o = b.operand("x", 96, 64), b.operand("y", 64, 128), b.operand("o", 96, 128)
    b.store(o, b.add(b.load(o), b.dot(b.load(x), b.load(y), F32)))
    b.run_through("fuse")
    (matmul,) = b.find("matmul")
    self.assertEqual((matmul.out, matmul.lhs, matmul.accumulate.known), (o, x, True))
    self.assertNotIn(o, [write.ref for write in b.find("write")])

  def test_a_chain_may_be_thousands_of_operations_long(self):
    b = KernelBuilder()
    o = b.operand("o", 32)
    x = b.load(o)
    for _ in range(3000):
      x = b.mul(x, x)
    b.store(o, x)
    with mock.patch.object(roll_loops, "run"):  # It would make a loop of the chain.
      b.run_through("fuse")
    self.assertLen(b.find("mul"), 3000)


if __name__ == "__main__":
  absltest.main()
