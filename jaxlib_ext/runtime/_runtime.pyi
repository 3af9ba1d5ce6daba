from collections.abc import Callable, Sequence
from typing import Any

EXECUTION_ID_BYTES: int

class Kernel:
  """Keeps a kernel's code alive; see kernel.h."""

  @property
  def entry(self) -> int: ...
  @property
  def name(self) -> str: ...
  @property
  def arena_bytes(self) -> int: ...
  @property
  def max_workers(self) -> int: ...
  @property
  def collective(self) -> bool: ...

def register_kernel(
  key: str,
  name: str,
  entry: int,
  arena_bytes: int,
  zeroed: Sequence[Sequence[int]],
  max_workers: int,
  collective: bool,
  awaited: Sequence[int],
  /,
) -> Kernel: ...
def find_kernel(key: str, /) -> Kernel | None: ...
def take_dead_entries() -> list[int]:
  """The entry addresses of the kernels that have died since the last call."""

def abi_symbols() -> dict[str, int]:
  """The addresses of the functions of abi.h."""

def race_found() -> bool:
  """Whether the sanitizer has met a race since the last call that looks for them began."""

def set_max_threads(threads: int, /) -> None: ...
def set_interrupt_policy(policy: Callable[[bool], bool] | None, /) -> None:
  """`policy` says whether a SIGINT stops kernels, given whether its handler has raised.

  If a kernel's thread is the main one, it runs the handler first. What that raises is raised again
  when the thread returns to Python.
  """

def set_host_function(function: Callable[[int, int, bytes], bytes | str] | None, /) -> None:
  """`function` is the HostFunction of host.h, and returns the results or an error's message.

  What it raises is treated as from the handler of a SIGINT.
  """

def stop_signalled_kernels() -> None:
  """Stops the kernels that were running at the last SIGINT, though the policy let them go on."""

def execution_has_failed(id: bytes, /) -> bool:
  """Whether an error has stopped all its devices."""

def fail_execution(id: bytes, message: str, /) -> None:
  """Records an error that the devices raise at the end of their program; see execution.h."""

def live_executions() -> int: ...
def handlers() -> dict[str, Any]:
  """Capsules for `jax.ffi`; see handlers.h."""
