"""Tests of the passes together: the size of the code, the dump, and who is blamed for bad IR."""

import os
import pathlib
import re
import tempfile
from unittest import mock

from absl.testing import absltest

from smalti.mosaic.cpu import pipeline
from smalti.mosaic.cpu.llvm import target
from smalti.mosaic.cpu.passes import fuse
from smalti.mosaic.ir import errors
from smalti.mosaic.ir.dtypes import F32
from smalti.mosaic.ir_test_util import KernelBuilder


def _attention(n):
  """Has a dot, a transpose, a reduction, a broadcast, a mask and an edge block, all `n` square."""
  b = KernelBuilder()
  q, k, o = (b.operand(name, 3 * n - 1, n) for name in "qko")
  with b.grid([3]) as (i,):
    q, k = (b.load(b.block(x, (n, n), i, 0)) for x in (q, k))
    scores = b.dot(q, b.transpose(k, (1, 0)), F32)
    weights = b.apply("exp", b.sub(scores, b.broadcast(b.reduce("max", scores, [1]), (n, n), [0])))
    causal = b.apply("ge", b.iota((n, n), 0), b.iota((n, n), 1))
    b.store(b.block(o, (n, n), i, 0, output=True), weights, causal)
  return b.kernel


class PipelineTest(absltest.TestCase):
  def test_code_does_not_grow_with_the_block(self):
    for machine in target.AVX2, target.AVX512:
      small, large = (pipeline.to_llvm(_attention(n), machine).count("\n") for n in (1031, 16391))
      self.assertLess(large, 1.25 * small)

  def test_the_stack_does_not_grow_with_the_kernel(self):
    def stack(count):
      b = KernelBuilder()
      x, o = b.operand("x", 64, 8), b.operand("o", 64, 8)
      for _ in range(count):
        b.copy(b.at(o, b.unknown()), b.at(x, b.unknown()), [b.unknown()])
      return re.findall("alloca .*", pipeline.to_llvm(b.kernel, target.AVX2))

    self.assertNotEmpty(stack(1))
    self.assertEqual(stack(5), stack(1))

  def test_the_same_kernel_gives_the_same_code(self):
    self.assertEqual(*(pipeline.to_llvm(_attention(40), target.AVX2) for _ in range(2)))

  def test_dump(self):
    root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    with mock.patch.dict(os.environ, SMALTI_DUMP=str(root)):
      text = pipeline.to_llvm(_attention(40), target.AVX2, "label")
    files = sorted((root / "example-label").iterdir())
    passes = [f"{name}.ir" for name, _ in pipeline.passes(target.AVX2)]
    self.assertEqual([f.name[3:] for f in files], ["frontend.ir", *passes, "emit.ll", "machine.s"])
    self.assertRegex(files[0].read_text(), r"dot\(.*# model.py:12")
    self.assertIn("nest(", files[-3].read_text())
    self.assertEndsWith(files[-2].read_text(), text)
    self.assertIn("vfmadd", files[-1].read_text())

  def test_a_pass_that_breaks_the_ir_is_named(self):
    with (
      mock.patch.object(fuse, "run", lambda kernel, **_: kernel.body.ops.reverse()),
      self.assertRaisesRegex(errors.CompilerBug, "After the pass fuse: .* not defined before"),
    ):
      pipeline.to_llvm(_attention(40), target.AVX2, verify=True)


if __name__ == "__main__":
  absltest.main()
