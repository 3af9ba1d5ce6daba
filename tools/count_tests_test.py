"""Tests of the count that CI ends with."""

import collections
import pathlib

from absl.testing import absltest

from smalti.tools import count_tests


class CountTest(absltest.TestCase):
  def result(self, status, cases):
    xml = self.create_tempfile(content=f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    output = {"name": "test.xml", "uri": pathlib.Path(xml.full_path).as_uri()}
    return {"testResult": {"status": status, "testActionOutput": [output]}}

  def test_counts_cases(self):
    events = [
      {"completed": {"success": True}},
      self.result("PASSED", '<testcase/><testcase/><testcase status="notrun"/>'),
      self.result(
        "FAILED", "<testcase/><testcase><failure/></testcase><testcase><error/></testcase>"
      ),
    ]
    self.assertEqual(
      count_tests.summary(events, collections.Counter()), "1 skipped\n3 passed, 2 failed"
    )

  def test_a_crash_or_broken_build_is_a_failure(self):
    events = [self.result("FAILED", "<testcase/>"), {"completed": {}}]
    self.assertEqual(count_tests.summary(events, collections.Counter()), "1 passed, 2 failed")

  def test_runs_add_up(self):
    counts = collections.Counter()
    count_tests.summary([self.result("FAILED", "<testcase/>")], counts)
    second = [self.result("PASSED", "<testcase/>")]
    self.assertEqual(count_tests.summary(second, counts), "2 passed, 1 failed")


if __name__ == "__main__":
  absltest.main()
