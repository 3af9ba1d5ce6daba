"""Checks each kernel that a program lowers, in its own process and in all that it starts.

This is the inside of `smalti check`. Each verdict goes to a file at once, since a worker may end
without running its exit handlers. The folder is private to the user, and a variable names it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pathlib
import pickle
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from smalti.pallas import chips
from smalti.pallas.check import calls, verdict
from smalti.pallas.integration import activation, environment, observers, settings
from smalti.pallas.report.check_report import Kernel
from smalti.pallas.report.explanation import Explanation

_REQUEST = "request"


@dataclasses.dataclass(frozen=True)
class Request:
  chip: str  # For a kernel that runs under none.
  overrides: bool  # Whether it is for the others too.
  explains: bool


@contextlib.contextmanager
def of_all_processes(request: Request) -> Iterator[list[Kernel]]:
  """The list is filled when the block ends, in the order in which the kernels were met."""
  kernels: list[Kernel] = []
  with tempfile.TemporaryDirectory(prefix="smalti-check-") as folder:
    pathlib.Path(folder, _REQUEST).write_bytes(pickle.dumps(request))
    os.environ |= {environment.CHECK_FOLDER: folder, "SMALTI_CHIP": request.chip}
    join(folder)
    yield kernels
    stamped = [pickle.loads(file.read_bytes()) for file in pathlib.Path(folder).glob("*.kernel")]
    kernels += (kernel for _, kernel in sorted(stamped, key=lambda pair: pair[0]))


@functools.cache
def join(folder: str) -> None:
  """Makes this process record, for as long as the folder is there."""
  with contextlib.suppress(FileNotFoundError):  # The command has ended, and left this one running.
    recorder = _Recorder(pathlib.Path(folder))
    observers.OF_KERNELS.insert(0, recorder.lowered)  # Before `strict` can refuse the kernel.
    observers.OF_SHAPES.append(recorder.traced)


class _Recorder:
  def __init__(self, folder: pathlib.Path) -> None:
    self._folder = folder
    self._request: Request = pickle.loads((folder / _REQUEST).read_bytes())

  def _chip(self) -> chips.Chip:
    own = None if self._request.overrides else getattr(settings.current(), "chip", None)
    return own or chips.CHIPS[self._request.chip]

  def lowered(self, ctx: Any, params: Mapping[str, Any]) -> None:
    self._check(calls.Call.of(ctx, params))

  def traced(self, traced: Any) -> None:
    found: list[calls.Call] = []
    if calls.has_kernels(traced):
      # What is only traced need not be a program that can be lowered, as one with free axes is not.
      with contextlib.suppress(Exception):
        calls.find(traced, self._chip(), found.append)
    for call in found:
      self._check(call)

  def _check(self, call: calls.Call) -> None:
    chip = self._chip()
    key = repr((chip.name, call.identity, sorted(call.internal))).encode(errors="replace")
    file = self._folder / f"{hashlib.sha256(key).hexdigest()}.kernel"
    if file.exists() or not self._folder.exists():
      return
    is_shown = chip == getattr(settings.current(), "chip", None)
    with contextlib.nullcontext() if is_shown else activation.enabled(chip.name):
      kernel = verdict.while_lowering(call, chip, explain=self._request.explains)
    explained = kernel.explain() if self._request.explains else Explanation()
    stored = dataclasses.replace(kernel, explain=_Known(explained), refusal=None)
    part = file.with_suffix(f".{os.getpid()}")
    part.write_bytes(pickle.dumps((time.time(), stored)))
    part.replace(file)


@dataclasses.dataclass(frozen=True)
class _Known:
  explanation: Explanation

  def __call__(self) -> Explanation:
    return self.explanation
