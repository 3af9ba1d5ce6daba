from absl.testing import absltest, parameterized

from smalti.mosaic.ir import elementwise
from smalti.mosaic.ir.dtypes import BF16, BOOL, F32, I16, I32


class CheckTest(parameterized.TestCase):
  @parameterized.parameters(
    ("add", [BOOL, BOOL], BOOL),
    ("lt", [I32, I32], BOOL),
    ("select", [BOOL, F32, F32], F32),
    ("convert", [F32], BOOL),
    ("bitcast", [BF16], I16),
  )
  def test_accepts(self, name, operands, result):
    self.assertIsNone(elementwise.check(name, operands, result))

  @parameterized.parameters(
    ("frobnicate", [F32], F32, "no elementwise op"),
    ("add", [F32], F32, "takes 2 operands, not 1"),
    ("add", [F32, BF16], F32, "one type"),
    ("add", [F32, F32], BF16, "gives f32, not bf16"),
    ("exp", [I32], I32, "not defined on i32"),
    ("lt", [F32, F32], F32, "gives bool"),
    ("select", [I32, F32, F32], F32, "must be bool"),
    ("select", [BOOL, F32, I32], F32, "one type"),
    ("bitcast", [F32], I16, "width"),
  )
  def test_complains(self, name, operands, result, complaint):
    self.assertIn(complaint, elementwise.check(name, operands, result))


if __name__ == "__main__":
  absltest.main()
