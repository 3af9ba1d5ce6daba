"""Tests of the environment variables, each in a new process that JAX starts the plugin in."""

import os
import subprocess
import sys
import textwrap

from absl.testing import absltest, parameterized

_KERNEL = """
import jax, numpy as np
from jax.experimental import pallas as pl

def double(x_ref, o_ref):
  o_ref[...] = x_ref[...] * 2

x = np.ones((8, 128), np.float32)
call = jax.jit(pl.pallas_call(double, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype)))
"""


class PluginTest(parameterized.TestCase):
  def run_script(self, script, prelude="import jax\n", **variables):
    info = self.create_tempdir().mkdir("smalti_test-0.dist-info")
    info.create_file("METADATA", "Name: smalti-test\nVersion: 0\n")
    info.create_file(
      "entry_points.txt", "[jax_plugins]\nsmalti = smalti.pallas.integration.plugin\n"
    )
    path = os.pathsep.join([os.path.dirname(info.full_path), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
      [sys.executable, "-c", prelude + textwrap.dedent(script)],
      env={**os.environ, "PYTHONPATH": path, **variables},
      capture_output=True,
      text=True,
      timeout=240,
    )
    self.assertEqual(result.returncode, 0, result.stderr)
    self.assertNotIn("plugin configuration error", result.stderr)
    return result.stdout.splitlines()

  def test_not_asked_for(self):
    script = """
      import sys
      print(jax.default_backend())
      print(*sorted(m for m in sys.modules if m.startswith(("smalti", "llvmlite"))))
    """
    self.assertEqual(
      self.run_script(script, SMALTI_CHIP="", SMALTI_SANITIZE="0"),
      [
        "cpu",
        "smalti smalti.pallas smalti.pallas.integration smalti.pallas.integration.environment"
        " smalti.pallas.integration.plugin",
      ],
    )

  @parameterized.parameters(
    ("tpu-v5e", "jax.default_backend()", "tpu"),
    ("h100", "jax.devices('gpu')[0].compute_capability", "9.0"),
    ("h100", "jax.devices('cpu')[0].platform, jax.devices()[0].platform", "cpu gpu"),
    ("h100", "jax.local_devices(backend='cpu')[0].platform", "cpu"),
    ("v4", "jax.jit(lambda: jax.devices()[0].num_cores)()", "2"),
  )
  def test_the_first_question_is_answered(self, chip, question, answer):
    self.assertEqual(self.run_script(f"print({question})", SMALTI_CHIP=chip), [answer])

  def test_kernel_is_compiled(self):
    script = """
      print("smalti" in call.lower(x).as_text(), call(x).sum(), jax.default_backend())
    """
    self.assertEqual(self.run_script(script, _KERNEL, SMALTI_CHIP="host"), ["True 2048.0 cpu"])

  def test_the_environment_lies_under_a_block(self):
    script = """
      import smalti
      with smalti.enabled("h100"):
        print(jax.default_backend())
      print(jax.default_backend())
    """
    self.assertEqual(self.run_script(script, SMALTI_CHIP="tpu-v4"), ["gpu", "tpu"])

  def test_the_program_outranks_the_environment(self):
    script = "import smalti; smalti.disable(); print(jax.default_backend())"
    self.assertEqual(self.run_script(script, SMALTI_CHIP="tpu-v4"), ["cpu"])

  @parameterized.parameters(
    ({"SMALTI_CHIP": "tpu-v5x"}, "", "SMALTI_CHIP: Unknown chip 'tpu-v5x'"),
    ({"SMALTI_SANITIZE": "maybe"}, "", "SMALTI_SANITIZE='maybe' is not a boolean"),
    ({"SMALTI_CHIP": "host"}, "jax.__version__ = '0.99.0'\n", "jax 0.99.0 is installed"),
  )
  def test_a_mistake_raises_at_the_first_kernel(self, variables, setup, message):
    script = """
      print(jax.numpy.sum(x))
      try:
        call(x)
      except (ValueError, RuntimeError) as error:
        print(error)
    """
    total, error, *_ = self.run_script(script, _KERNEL + setup, **variables)
    self.assertEqual(total, "1024.0")
    self.assertIn(message, error)


if __name__ == "__main__":
  absltest.main()
