"""Constants, and the instructions of hot ops. tests/cpu/arithmetic_test.py checks the values."""

import re

import numpy as np
from absl.testing import absltest, parameterized

from smalti.mosaic.cpu.llvm import arithmetic, builder, compile
from smalti.mosaic.cpu.llvm.expression import Expr
from smalti.mosaic.cpu.llvm.target import AVX2, AVX512, NEON
from smalti.mosaic.ir import dtypes, elementwise
from smalti.mosaic.ir.dtypes import BF16, BOOL, F16, F32, F64


def _instructions(target, name, dtype, result):
  """The mnemonics of an op on a register's worth of f32, less moves and loads of constants."""
  lanes, module = target.vector_bytes // 4, builder.Module()
  operands = [dtype] * elementwise.OPS[name].arity
  types = [builder.register_type(t, lanes) for t in (result, *operands)]
  fn = module.function("f", types[0], types[1:], exported=True)
  fn.ret(arithmetic.emit(fn, target, name, fn.parameters, operands, result))
  mnemonics = re.findall(r"^\t(\w+)", compile.to_assembly(str(module), target), re.MULTILINE)
  return [m for m in mnemonics if not re.search("mov|broadcast|dup|ret|vzero|vxorps|adrp|ldr", m)]


class ArithmeticTest(parameterized.TestCase):
  @parameterized.parameters(
    (F32, -0.0, 0x80000000),
    (F32, 1e39, 0x7F800000),
    (F32, np.uint32(1).view(np.float32), 1),
    (F32, np.uint32(0xFF800001).view(np.float32), 0xFF800001),
    (F64, np.uint64(0x7FF0000000000005).view(np.float64), 0x7FF0000000000005),
    (BF16, 1.5, 0x3FC0),
    (F16, -np.inf, 0xFC00),
    (dtypes.ALL["float8_e4m3fn"], np.nan, 0x7F),
    (dtypes.ALL["int4"], -3, 0xFD),
    (dtypes.ALL["uint4"], -1, 0x0F),
    (dtypes.U64, 2**64 - 1, 2**64 - 1),
    (BOOL, np.True_, 1),
  )
  def test_constant(self, dtype, value, code):
    module = builder.Module()
    fn = module.function("f", builder.I64, [], exported=True)
    lane = Expr(fn, fn.extract(arithmetic.constant(dtype, value, 4), 3))
    fn.ret(lane.bits().resize(64).val)
    result = re.search(r"ret i64 (-?\d+)", compile.optimize(str(module), AVX2))
    self.assertEqual(int(result[1]) % 2**64, code)

  @parameterized.parameters(
    ("exp", F32, F32, (14, 14, 16)),
    ("max", F32, F32, (3, 3, 1)),
    ("min", F32, F32, (3, 3, 1)),
    ("div", F32, F32, (1, 1, 1)),
    ("tanh", F32, F32, (21, 19, 22)),
    ("log", F32, F32, (25, 22, 31)),
    ("convert", BF16, F32, (1, 1, 1)),
    ("convert", F32, BF16, (10, 7, 8)),
    ("convert", F16, F32, (1, 1, 1)),
    ("convert", F32, F16, (1, 1, 1)),
    ("convert", F32, dtypes.I32, (7, 5, 1)),
  )
  def test_instruction_count(self, name, dtype, result, limits):
    for target, limit in zip((AVX2, AVX512, NEON), limits):
      instructions = _instructions(target, name, dtype, result)
      self.assertBetween(len(instructions), 1, limit, (target.cpu, instructions))


if __name__ == "__main__":
  absltest.main()
