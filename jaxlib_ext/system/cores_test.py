"""CPU quotas, read from trees laid out as the kernel's are."""

import os
import pathlib
import tempfile
from unittest import mock

from absl.testing import absltest, parameterized

from smalti.jaxlib_ext.system import cores

_V2 = "30 23 0:26 {root} {top}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
_V1 = (
  "31 23 0:27 {root} {top}/set rw - cgroup cgroup rw,cpuset\n"
  "32 23 0:28 {root} {top}/v1 rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
)


def v1(folder, quota):
  return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


class QuotaTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("v2_rounds_up", "0::/\n", _V2, "/", {"v2/cpu.max": "150000 100000\n"}, [2]),
    ("v2_part_of_a_core", "0::/\n", _V2, "/", {"v2/cpu.max": "1000 100000\n"}, [1]),
    ("v2_unlimited", "0::/\n", _V2, "/", {"v2/cpu.max": "max 100000\n"}, []),
    (
      "v2_limited_above",
      "0::/pod:a/app\n",
      _V2,
      "/",
      {"v2/pod:a/app/cpu.max": "800000 100000\n", "v2/pod:a/cpu.max": "150000 50000\n"},
      [8, 3],
    ),
    ("v2_outside_the_namespace", "0::/../b\n", _V2, "/", {"v2/cpu.max": "1 1\n"}, []),
    ("v1_on_the_host", "4:cpu,cpuacct:/a\n", _V1, "/", v1("v1/a", 400000) | v1("v1", -1), [4]),
    ("v1_in_docker", "4:cpu,cpuacct:/docker/1f\n", _V1, "/docker/1f", v1("v1", 200000), [2]),
    (
      "hybrid",
      "5:cpuset:/b\n4:cpu,cpuacct:/a\n0::/a\n",
      _V2 + _V1,
      "/",
      v1("v1/a", 300000) | v1("set/a", 100000) | v1("v1/b", 100000),
      [3],
    ),
    ("nonsense", "0::/\n", _V2, "/", {"v2/cpu.max": "1 0\n"}, []),
  )
  def test_quotas(self, groups, mounts, root, files, expected):
    top = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory(suffix=" a")))
    mounts = mounts.format(root=root, top=str(top).replace(" ", r"\040"))
    for name, text in {"cgroup": groups, "mountinfo": mounts, **files}.items():
      (top / name).parent.mkdir(parents=True, exist_ok=True)
      (top / name).write_text(text)
    self.assertEqual(list(cores.quotas(top)), expected)

  @parameterized.parameters(([], 16), ([8, 3], 3), ([64], 16))
  def test_the_least_limit_holds(self, quotas, expected):
    with (
      mock.patch.object(os, "sched_getaffinity", return_value=range(16), create=True),
      mock.patch.object(cores, "quotas", return_value=quotas),
    ):
      self.assertEqual(cores.usable(), expected)

  def test_a_system_with_no_affinity_and_no_proc(self):
    self.assertEmpty(list(cores.quotas(pathlib.Path("/no/such/folder"))))
    macos = mock.Mock(["cpu_count"], cpu_count=lambda: 1)
    with mock.patch.object(cores, "os", macos), mock.patch.object(cores, "_read", lambda _: ""):
      with cores.confined_to_one():
        self.assertEqual(cores.usable(), 1)


if __name__ == "__main__":
  absltest.main()
