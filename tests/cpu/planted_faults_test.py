"""Kernels that JAX ships are quiet under the sanitizer as they stand, and reported once broken."""

import jax
from absl.testing import absltest, parameterized

from smalti.tests.cpu import planted_faults

jax.config.update("jax_num_cpu_devices", 4)


class PlantedFaultsTest(parameterized.TestCase):
  @parameterized.parameters(
    ("matmul", "skip an initialization", "uninitialized"),
    ("flash_attention_causal", "skip an initialization", "uninitialized"),
    ("grouped_matmul", "mark all axes parallel", "race"),
    ("ragged_paged_attention", "drop a wait", "race"),
    ("ring_all_gather", "shift an index", "out of bounds"),
  )
  def test_every_fault_is_found(self, kernel, fault, word):
    trials = list(planted_faults.trials(kernel, [fault]))
    self.assertNotEmpty(trials)
    for trial in trials:
      self.assertIn(word, trial.error or "", trial.place)

  @parameterized.parameters(
    "splash_attention", "paged_attention", "hopper_matmul", "hopper_attention", "blackwell_matmul"
  )
  def test_quiet(self, kernel):
    self.assertEmpty(list(planted_faults.trials(kernel, faults=[])))


if __name__ == "__main__":
  absltest.main()
