"""The kernels that ship with JAX, unmodified, against jax.numpy."""

import jax
from absl.testing import absltest, parameterized

from smalti.cli.bench import catalog, workload
from smalti.tests import harness

_NAMES = [name for name, entry in catalog.WORKLOADS.items() if entry.chip.startswith("tpu")]


class ShippedKernelsTest(harness.TpuTestCase):
  def check(self, job):
    with jax.default_matmul_precision("highest"):
      compiled = jax.jit(job.kernel).lower(*job.args).compile()
      want = jax.jit(job.plain)(*job.args)
    if not harness.ON_HARDWARE:
      self.assertIn('smalti = "kernel"', compiled.as_text())
    self.assertLessEqual(workload.error(compiled(*job.args), want), job.tolerance)

  @parameterized.parameters(*_NAMES)
  def test_workload(self, name):
    self.check(catalog.WORKLOADS[name].build(1))

  @parameterized.parameters(("matmul", 128), ("matmul", 1024), ("flash_attention_causal", 128))
  def test_other_block_sizes(self, name, block):
    self.check(catalog.WORKLOADS[name].build(2, block=block))


if __name__ == "__main__":
  absltest.main()
