"""How many cores this process can keep busy."""

import contextlib
import os
import pathlib
import re
from collections.abc import Iterator


def usable() -> int:
  """The cores that it may run on, or its container's CPU quota, rounded up, if that is less."""
  has_affinity = hasattr(os, "sched_getaffinity")
  cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
  return min([cores, *quotas(pathlib.Path("/proc/self"))])


def quotas(process: pathlib.Path) -> Iterator[int]:
  """The limit, in cores, of each control group above the process that has one."""
  for group in _control_groups(process):
    limit = _read(group / "cpu.max").split()  # Version 2: "max" stands for none.
    if not limit:  # Version 1: -1 does.
      limit = [_read(group / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
    if len(limit) == 2 and all(n.isdecimal() and int(n) for n in limit):
      yield -(-int(limit[0]) // int(limit[1]))


def _control_groups(process: pathlib.Path) -> Iterator[pathlib.Path]:
  """The folder of the process's group and of each visible ancestor, where CPU time is limited."""
  groups = {}
  for controllers, path in re.findall(r"^\d+:(.*?):(.*)$", _read(process / "cgroup"), re.M):
    if not controllers or "cpu" in controllers.split(","):
      groups["cgroup" if controllers else "cgroup2"] = pathlib.PurePath(path)
  mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
  for root, folder, kind, options in re.findall(mounts, _read(process / "mountinfo"), re.M):
    if kind in groups and (kind == "cgroup2" or "cpu" in options.split(",")):
      # A container mounts its own group as the root, and may still be told the host's name for it.
      root, group = _unescape(root), groups[kind]
      below = group.relative_to(root) if group.is_relative_to(root) else pathlib.PurePath()
      if ".." not in below.parts:
        yield from (pathlib.Path(_unescape(folder), path) for path in (below, *below.parents))


def _unescape(field: str) -> str:
  return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _read(path: pathlib.Path) -> str:
  """Empty if there is no such file, as on macOS."""
  try:
    return os.fsdecode(path.read_bytes())
  except OSError:
    return ""


@contextlib.contextmanager
def confined_to_one() -> Iterator[None]:
  """Keeps every thread on one core. macOS cannot, so there it does nothing."""
  if not hasattr(os, "sched_setaffinity"):
    yield
    return

  def confine(allowed: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
      with contextlib.suppress(ProcessLookupError):
        os.sched_setaffinity(int(thread), allowed)

  cores = os.sched_getaffinity(0)
  confine({max(cores)})
  try:
    yield
  finally:
    confine(cores)
