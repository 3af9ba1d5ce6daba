"""Cross-compiles elementwise ops, and checks that the code calls nothing but the C math library."""

import re

from absl.testing import absltest, parameterized

from smalti.mosaic.cpu.llvm import compile, target
from smalti.mosaic.ir import dtypes
from smalti.tests.cpu import op_runner

_LIBM = re.compile(
  "(exp|exp2|expm1|log|log2|log1p|pow|cbrt|tanh|erfc?|sin|cos|tan|atan2|fmod|fma"
  "|floor|ceil|trunc|round|nearbyint|lgamma)f?"
)
# One of each class of type that has its own code.
_DTYPES = ("bool", "int8", "uint32", "int64", "float8_e5m2", "bfloat16", "float16", "float64")


class TargetsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("x86_64", target.X86_64, 4),
    ("avx2", target.AVX2, 1),
    ("avx512", target.AVX512, 16),
    ("avx512_scalar", target.AVX512, 0),
    ("neon", target.NEON, 4),
    ("neon_scalar", target.NEON, 0),
  )
  def test_needs_no_compiler_runtime(self, machine, lanes):
    types = [dtypes.F32, *(dtypes.ALL[name] for name in _DTYPES)]
    ops = [op for t in types for op in op_runner.ops_on(t) + op_runner.conversions_of(t)]
    module = op_runner.module_of([op for op in ops if op.result in types], machine, lanes)
    assembly = compile.to_assembly(str(module), machine)
    called = set(re.findall(r"^\t(?:callq|jmp|bl?)\t\*?(\w+)", assembly, re.MULTILINE))
    self.assertIn("fmodf", called)
    self.assertEmpty([name for name in called if not _LIBM.fullmatch(name)])


if __name__ == "__main__":
  absltest.main()
