"""Runs pytest as a user would, with the plugin and under `smalti check`."""

import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

from absl.testing import absltest

_KERNELS = """
import jax, numpy as np, pytest, smalti, unittest
from jax.experimental import pallas as pl

X = np.ones((24, 128), np.float32)

def double(x_ref, o_ref):
  o_ref[...] = x_ref[...] * 2

def accumulate(x_ref, o_ref):
  o_ref[...] += x_ref[...]

def by_rows(rows, kernel=double):
  block, out = pl.BlockSpec((rows, 128), lambda i: (i, 0)), jax.ShapeDtypeStruct(X.shape, X.dtype)
  return pl.pallas_call(kernel, out, grid=(24 // rows,), in_specs=[block], out_specs=block)

KINDS = {"tpu-v5e": "TPU v5 lite", "tpu-v6e": "TPU v6 lite", "tpu-v4": "TPU v4", None: "cpu"}
"""
_SUITE = """
AT_IMPORT = jax.default_backend()

def test_chip(smalti_chip):
  assert (AT_IMPORT, jax.devices()[0].device_kind) == ("tpu", KINDS[smalti_chip])
  assert np.asarray(by_rows(8)(X)).min() == 2

def test_refused():
  by_rows(3)(X)

def test_expected_refusal():
  with pytest.raises(ValueError):
    by_rows(3)(X)

@pytest.mark.smalti(chips="tpu-v4")
def test_uninitialized():
  np.asarray(by_rows(8, accumulate)(X))

@pytest.mark.smalti(chips=["v4"], strict=False)
def test_lenient():
  by_rows(3)(X)

@pytest.mark.smalti(chips=[])
def test_exempt(smalti_chip):
  assert (smalti_chip, jax.default_backend()) == (None, "cpu")

class Suite(unittest.TestCase):
  @classmethod
  def setUpClass(cls):
    cls.kind = jax.devices()[0].device_kind

  def test_each(self):
    self.assertEqual(self.kind, jax.devices()[0].device_kind)
    self.assertIn(self.kind, ("TPU v5 lite", "TPU v6 lite"))

  @pytest.mark.smalti(chips=["tpu-v4"])
  def test_own(self):
    self.assertEqual(self.kind, "TPU v4")

  @pytest.mark.smalti(chips=[])
  def test_none(self):
    self.assertEqual(self.kind, "cpu")
"""


class PytestTest(absltest.TestCase):
  def run_python(self, source, *arguments):
    self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    (self.folder / "test_kernels.py").write_text(source, encoding="utf-8")
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "SMALTI_LIBTPU": "0"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr

  def outcomes(self, output):
    found = re.findall(r"^(PASSED|FAILED|ERROR) test_kernels.py::(\S+)", output, re.M)
    return {name: outcome for outcome, name in found}

  def test_a_suite_on_two_chips_and_two_workers(self):
    options = "--smalti-chip=v5e --smalti-chip=tpu-v6e --smalti-strict -n 2 -rA --tb=line"
    _, output = self.run_python(_KERNELS + _SUITE, "pytest", *options.split())
    chips = "tpu-v5e", "tpu-v6e"
    passed = [f"{name}[{c}]" for name in ("test_chip", "test_expected_refusal") for c in chips]
    passed += [*(f"Suite::test_each[{c}]" for c in chips), "Suite::test_own"]
    passed += ["test_lenient", "test_exempt", "Suite::test_none"]
    failed = [*(f"test_refused[{c}]" for c in chips), "test_uninitialized"]
    want = dict.fromkeys(passed, "PASSED") | dict.fromkeys(failed, "FAILED")
    self.assertEqual(self.outcomes(output), want, output)
    summary = output.split("= smalti =")[1].split("short test summary")[0]
    self.assertIn("2 kernels ran, with 5 findings", summary)
    self.assertRegex(summary, r"`double` at \S+test_kernels.py:7, on tpu-v4, tpu-v5e, tpu-v6e")
    self.assertRegex(summary, r"test_refused\[tpu-v6e\]\n.*error\[block-shape\]")
    self.assertRegex(summary, r"test_uninitialized\n.*uninitialized.*`accumulate`")

  def test_a_method_is_selected_as_a_parametrised_test_is(self):
    selected = "test_kernels.py::Suite::test_each[tpu-v6e]"
    options = "--smalti-chip=v5e,v6e", "--collect-only", "-q", selected
    _, output = self.run_python(_KERNELS + _SUITE, "pytest", *options)
    self.assertEqual(re.findall("test_kernels.py::.*", output), [selected])

  def test_a_mark_alone_is_for_its_own_test(self):
    suite = """
@pytest.mark.smalti(chips=["tpu-v5e"])
def test_marked():
  assert jax.default_backend() == "tpu"

def test_plain(smalti_chip):
  assert (smalti_chip, jax.default_backend()) == (None, "cpu")
  with pytest.raises(ValueError, match="interpret"):
    by_rows(8)(X)

@pytest.mark.smalti(chips=["tpu-v5e"], strict=False)
def test_no_finding():
  pass
"""
    _, output = self.run_python(_KERNELS + suite, "pytest", "-rA", "--strict-markers")
    self.assertEqual(set(self.outcomes(output).values()), {"PASSED"}, output)

  def test_installed_and_not_asked_for(self):
    suite = "import sys\ndef test_alone():\n  assert 'jax' not in sys.modules"
    status, output = self.run_python(suite, "pytest")
    self.assertEqual(status, 0, output)
    self.assertNotIn("= smalti =", output)

  def test_mistakes_are_named(self):
    self.assertRegex(self.run_python("", "pytest", "--smalti-chip=tpu-v99")[1], "tpu-v99.*tpu-v5e")
    self.assertIn("needs a chip", self.run_python("", "pytest", "--smalti-strict")[1])
    suite = "import pytest\n@pytest.mark.smalti(chip='h100')\ndef test_it(): pass"
    self.assertRegex(self.run_python(suite, "pytest")[1], "mark `smalti` of .*test_it.*'chip'")

  def test_check_follows_workers_chips_and_shapes(self):
    suite = """
def test_large(smalti_chip):
  x = jax.ShapeDtypeStruct((3072, 1024), np.float32)
  jax.eval_shape(pl.pallas_call(double, x), x)

def test_exported():
  jax.jit(by_rows(8, accumulate)).trace(X).lower(lowering_platforms=("tpu",))
"""
    command = "smalti.cli.main check -o found.json -m pytest -n 2 --smalti-chip=v5e,v6e"
    status, output = self.run_python(_KERNELS + suite, *command.split())
    report = json.loads((self.folder / "found.json").read_text())
    kernels = [(name, chip) for name in ("double", "accumulate") for chip in ("tpu-v5e", "tpu-v6e")]
    self.assertCountEqual([(k["name"], k["chip"]) for k in report["kernels"]], kernels, output)
    errors = [(d["code"], d["chip"]) for d in report["diagnostics"] if d["severity"] == "error"]
    self.assertEqual((status, errors), (1, [("vmem-limit", "tpu-v5e")]))
    self.assertNotEmpty(report["kernels"][0]["lines"])

  def test_sarif(self):
    command = "smalti.cli.main check -o found.sarif test_kernels.py"
    self.run_python(_KERNELS + "by_rows(3)(X)", *command.split())
    (run,) = json.loads((self.folder / "found.sarif").read_text())["runs"]
    result, place = run["results"][0], run["results"][0]["locations"][0]["physicalLocation"]
    self.assertEqual((result["ruleId"], result["level"]), ("block-shape", "error"))
    self.assertEqual([rule["id"] for rule in run["tool"]["driver"]["rules"]], ["block-shape"])
    self.assertEqual(place["artifactLocation"]["uri"], "test_kernels.py")
    self.assertIn("BlockSpec", _KERNELS.splitlines()[place["region"]["startLine"] - 1])


if __name__ == "__main__":
  absltest.main()
