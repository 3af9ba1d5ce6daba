import concurrent.futures
import os
import pathlib
import tempfile
from unittest import mock

from absl.testing import absltest, parameterized

from smalti.jaxlib_ext import disk_cache


class DiskCacheTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
    self.cache = disk_cache.DiskCache(self.folder)

  def files(self):
    return [path for path in self.folder.rglob("*") if path.is_file()]

  def test_round_trip(self):
    self.assertIsNone(self.cache.get("a"))
    self.cache.put("a", b"value")
    self.assertEqual(disk_cache.DiskCache(self.folder).get("a"), b"value")

  @parameterized.named_parameters(
    ("emptied", lambda data: b""),
    ("truncated", lambda data: data[:-1]),
    ("changed", lambda data: data[:-1] + b"!"),
  )
  def test_damaged_entry_is_a_miss(self, damage):
    self.cache.put("a", b"value")
    (path,) = self.files()
    path.write_bytes(damage(path.read_bytes()))
    self.assertIsNone(self.cache.get("a"))

  def test_entry_under_another_name_is_a_miss(self):
    self.cache.put("a", b"first")
    (first,) = self.files()
    self.cache.put("b", b"second")
    (second,) = set(self.files()) - {first}
    second.replace(first)
    self.assertIsNone(self.cache.get("a"))

  def test_unusable_folder_is_no_error(self):
    (self.folder / "file").touch()
    cache = disk_cache.DiskCache(self.folder / "file" / "cache")
    cache.put("a", b"value")
    self.assertIsNone(cache.get("a"))

  def test_is_bounded_and_keeps_what_is_used(self):
    cache = disk_cache.DiskCache(self.folder, max_bytes=1 << 20)
    cache.put("used", b"value")
    for i in range(200):
      # File times are too coarse to order steps this quick.
      for path in self.files():
        os.utime(path, (0, path.stat().st_mtime - 1))
      self.assertEqual(cache.get("used"), b"value")
      cache.put(str(i), bytes(20_000))
    self.assertBetween(sum(path.stat().st_size for path in self.files()), 1 << 19, 1 << 20)

  def test_leaves_other_files_alone(self):
    self.cache.put("a", b"value")
    notes = self.files()[0].with_name("notes.txt")
    notes.write_text("mine")
    disk_cache.DiskCache(self.folder, max_bytes=0).put("a", b"value")
    self.assertEqual(self.files(), [notes])

  def test_concurrent_writers_leave_whole_entries(self):
    values = [bytes([i]) * 50_000 for i in range(4)]

    def work(value):
      for _ in range(25):
        self.cache.put("a", value)
        self.assertIn(self.cache.get("a"), values)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      list(pool.map(work, values))
    self.assertLen(self.files(), 1)

  @parameterized.parameters(
    ({"SMALTI_CACHE_DIR": "/a", "XDG_CACHE_HOME": "/b"}, "/a"),
    ({"XDG_CACHE_HOME": "/b"}, "/b/smalti/kernels"),
    ({"HOME": "/c"}, "/c/.cache/smalti/kernels"),
    ({"SMALTI_CACHE_DIR": "off"}, None),
    ({"SMALTI_CACHE_DIR": ""}, None),
  )
  def test_from_environment(self, environment, folder):
    with mock.patch.dict(os.environ, environment, clear=True):
      cache = disk_cache.from_environment()
    self.assertEqual(cache and str(cache.folder), folder)


if __name__ == "__main__":
  absltest.main()
