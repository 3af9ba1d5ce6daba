"""Measures `smalti.check` without libtpu against libtpu, and tests the check that asks it.

The rules were written against seed 0. The default seed is another, so that its figure is honest.
"""

import collections
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
from absl import flags
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl

import smalti
from smalti.tests.libtpu import generated_kernels

os.environ["TPU_SKIP_MDS_QUERY"] = "1"

_SEED = flags.DEFINE_integer("seed", 1, "Which kernels to generate.")
_COUNT = flags.DEFINE_integer("count", 300, "How many kernels to generate.")
_VERDICTS = flags.DEFINE_string("verdicts", None, "A folder that keeps libtpu's verdicts.")


def _complaints(generation, folder):
  """libtpu's error for each kernel, or None. A kernel that it dies on counts as refused."""
  path = pathlib.Path(folder, f"{generation}-{_SEED.value}.jsonl")
  path.touch()
  env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
  while (done := len(path.read_text().splitlines())) < _COUNT.value:
    arguments = f"{generation}:2x2", _SEED.value, done, _COUNT.value
    command = [sys.executable, "-m", "smalti.tests.libtpu.oracle", *map(str, arguments)]
    with path.open("a") as file:
      status = subprocess.run(command, stdout=file, env=env).returncode
      if status > 0:
        raise RuntimeError("libtpu did not start")
      if status < 0:
        print(json.dumps(f"killed by signal {-status}"), file=file)
  return [json.loads(line) for line in path.read_text().splitlines()[: _COUNT.value]]


class AgreementTest(parameterized.TestCase):
  @parameterized.parameters("v5e", "v6e")
  def test_verdicts_agree(self, generation):
    self.enter_context(mock.patch.dict(os.environ, SMALTI_LIBTPU="0"))
    outcomes, seconds = collections.Counter(), []
    for index, complaint in enumerate(
      _complaints(generation, _VERDICTS.value or self.create_tempdir())
    ):
      family, function, types = generated_kernels.generate(_SEED.value, index)
      began = time.process_time()
      report = smalti.check(function, *types, chip=f"tpu-{generation}")
      seconds.append(time.process_time() - began)
      if report.ok == (complaint is None):
        by_jax = any(d.code == "jax-lowering" for d in report.diagnostics)
        outcomes["both accept" if report.ok else "both refuse" + ", by JAX" * by_jax] += 1
      else:
        outcomes["missed" if report.ok else "false alarm"] += 1
        print(f"Kernel {index} ({family}): libtpu says {str(complaint)[:300]}\n{report}")
    agreement = 1 - (outcomes["missed"] + outcomes["false alarm"]) / _COUNT.value
    median, most = statistics.median(seconds) * 1e3, max(seconds) * 1e3
    print(f"{generation}: {agreement:.1%} {dict(outcomes)}; {median:.0f} ms, at most {most:.0f}")
    self.assertEqual(outcomes["false alarm"], 0)
    self.assertGreaterEqual(agreement, 0.9)


class AskingTest(parameterized.TestCase):
  @parameterized.parameters("tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x")
  def test_asks_for_each_chip(self, chip):
    def check(shape):
      def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...].reshape(shape)

      call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(shape, jnp.float32))
      return smalti.check(call, jax.ShapeDtypeStruct((6, 100), jnp.float32), chip=chip)

    self.assertIn("libtpu accepted", str(check((1, 6, 100))))
    refused = check((100, 6))
    self.assertEqual([d.code for d in refused.diagnostics if d.severity == "error"], ["libtpu"])


if __name__ == "__main__":
  absltest.main()
