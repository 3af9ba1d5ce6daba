"""`smalti bench` on a small problem, and what it makes of results that are wrong or missing."""

import contextlib
import dataclasses
import io
import json
import os
import pathlib
import tempfile
from unittest import mock
from xml.etree import ElementTree

from absl.testing import absltest

from smalti.cli import main
from smalti.cli.bench import command, results, tpu_kernels


class BenchTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(mock.patch.dict(os.environ))
    for name in command.OPENBLAS_HANDICAPS:
      os.environ.pop(name, None)

  def bench(self, *flags):
    quick = ["--scale=1", "--rounds=1", "--interpreter-limit=0"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
      return main.main(["bench", "matmul", *quick, *flags]), output.getvalue()

  def test_reports_each_peer_and_draws_them(self):
    chart = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "chart.svg")
    status, output = self.bench("--json", f"--chart={chart}")
    (result,) = json.loads(output)["results"]
    self.assertEqual(status, 0)
    self.assertContainsSubset(["Smalti", "1 thread", "XLA", "OpenBLAS"], result["timings"])
    self.assertLess(max(timing["error"] for timing in result["timings"].values()), 1e-4)
    self.assertContainsSubset(["matmul", "OpenBLAS"], ElementTree.parse(chart).getroot().itertext())

  def test_a_wrong_result_gets_no_time_and_fails_the_command(self):
    broken = dataclasses.replace(tpu_kernels.matmul(1), kernel=lambda a, b: b @ a)
    with mock.patch.object(tpu_kernels, "matmul", lambda scale: broken):
      status, output = self.bench()
    self.assertEqual(status, 1)
    self.assertRegex(output, r"\| matmul +\| wrong \|")

  def test_table_gives_ratios_or_the_reason_for_none(self):
    timings = {
      "Smalti": results.Timing(0.002, 0),
      "XLA": results.Timing(0.005, 0),
      "interpret=True": results.Timing(note="fails"),
    }
    row = results.table([results.Result("job", 1e8, 1e11, timings)]).splitlines()[-1]
    self.assertEqual(row.replace(" ", ""), "|job|2.0|50|50%|2.50×|fails|")


if __name__ == "__main__":
  absltest.main()
