from typing import Any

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
  zeroed_bytes: int,
  max_workers: int,
  collective: bool,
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
def set_rendezvous_patience(milliseconds: int, /) -> None: ...
def handlers() -> dict[str, Any]:
  """Capsules for `jax.ffi`; see handlers.h."""
