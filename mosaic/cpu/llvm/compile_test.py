from concurrent import futures

from absl.testing import absltest

from smalti.mosaic.cpu.llvm import builder, compile, target
from smalti.mosaic.cpu.llvm.builder import I64, PTR, VOID, Type


def _fill(value, lanes=16):
  module = builder.Module()
  fn = module.function("fill", VOID, [PTR, I64], exported=True)
  with fn.loop(0, fn.parameters[1], lanes) as i:
    fn.store(builder.const(Type("float", lanes), value), fn.offset(fn.parameters[0], i, 4))
  fn.ret()
  return str(module)


class CompileTest(absltest.TestCase):
  def test_variables_become_registers(self):
    self.assertIn("alloca", _fill(1))
    self.assertNotIn("alloca", compile.optimize(_fill(1), target.AVX2))

  def test_a_loop_does_not_become_a_library_call(self):
    self.assertNotIn("memset", compile.to_assembly(_fill(0), target.AVX2))

  def test_vectors_are_as_wide_as_the_target(self):
    self.assertIn("%zmm", compile.to_assembly(_fill(1), target.AVX512))
    masked = compile.to_assembly(_fill(1), target.AVX512.without("avx512f"))
    self.assertIn("%ymm", masked)
    self.assertNotIn("%zmm", masked)

  def test_invalid_ir_raises(self):
    with self.assertRaisesRegex(RuntimeError, "dominate"):
      compile.to_object(
        "define i32 @f() { %a = add i32 %b, 1  %b = add i32 1, 1  ret i32 %a }", target.AVX2
      )

  def test_threads_get_the_same_code(self):
    def build(value):
      return compile.to_object(_fill(value), target.host())

    with futures.ThreadPoolExecutor(4) as pool:
      self.assertEqual(list(pool.map(build, range(16))), list(map(build, range(16))))


if __name__ == "__main__":
  absltest.main()
