"""A bounded folder of checksummed entries that any number of processes may share.

It is only ever a shortcut: whatever goes wrong with it is a miss, never an error.
"""

import contextlib
import dataclasses
import hashlib
import os
import pathlib
import tempfile

_SUFFIX = ".smalti"
# Each shard is trimmed alone, so that a write lists a small part of a large cache.
_SHARDS = 16
_BLOCK_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class DiskCache:
  """Keeps at most `max_bytes` under `folder`, dropping what was used least recently."""

  folder: pathlib.Path
  max_bytes: int = 512 << 20

  def get(self, key: str) -> bytes | None:
    path = self._path(key)
    try:
      data = path.read_bytes()
    except OSError:
      return None
    checksum, value = data[:32], data[32:]
    if checksum != _checksum(key, value):
      return None
    with contextlib.suppress(OSError):
      os.utime(path)
    return value

  def put(self, key: str, value: bytes) -> None:
    path = self._path(key)
    with contextlib.suppress(OSError):
      # Entries are code that will be run, so no other user may write them.
      self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
      path.parent.mkdir(mode=0o700, exist_ok=True)
      # Renamed when complete. One that a dying process leaves behind ages out like any entry.
      descriptor, partial = tempfile.mkstemp(suffix=_SUFFIX, dir=path.parent)
      try:
        with open(descriptor, "wb") as file:
          file.write(_checksum(key, value) + value)
        os.replace(partial, path)
      except OSError:
        os.unlink(partial)
      _trim(path.parent, self.max_bytes // _SHARDS)

  def _path(self, key: str) -> pathlib.Path:
    digest = hashlib.sha256(key.encode())
    return self.folder / f"{digest.digest()[0] % _SHARDS:x}" / (digest.hexdigest() + _SUFFIX)


def from_environment() -> DiskCache | None:
  """The cache in SMALTI_CACHE_DIR or the user's cache folder; none if that is empty or `off`."""
  folder = os.environ.get("SMALTI_CACHE_DIR")
  if folder is None:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # A user with no home has no cache, rather than one in the working directory.
    folder = os.path.join(base, "smalti", "kernels") if os.path.isabs(base) else ""
  return None if folder in ("", "off") else DiskCache(pathlib.Path(os.path.expanduser(folder)))


def _checksum(key: str, value: bytes) -> bytes:
  return hashlib.sha256(key.encode() + b"\0" + value).digest()


def _trim(shard: pathlib.Path, max_bytes: int) -> None:
  entries = []
  for entry in os.scandir(shard):
    if entry.name.endswith(_SUFFIX):
      with contextlib.suppress(OSError):  # Another process may be trimming too.
        stat = entry.stat()
        entries.append((stat.st_mtime_ns, stat.st_size, entry.path))
  kept = 0
  for _, size, path in sorted(entries, reverse=True):
    kept += size + -size % _BLOCK_BYTES
    if kept > max_bytes:
      with contextlib.suppress(OSError):
        os.unlink(path)
