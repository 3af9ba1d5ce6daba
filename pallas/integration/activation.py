"""Switches Smalti on and off, for the whole process.

The state is a stack. Its base belongs to `enable`, `disable` and the environment; each open
`enabled` block adds a layer. A block removes its own layer wherever that lies, so blocks that
overlap in different threads leave nothing behind.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from smalti.pallas import chips
from smalti.pallas.compat import jax_version
from smalti.pallas.integration import environment, settings


@dataclasses.dataclass(eq=False)
class _Layer:
  state: settings.State = None
  chosen: bool = False  # By the program, which outranks the environment.


_lock = threading.RLock()
_layers = [_Layer()]
_chip_shown: chips.Chip | None = None


def enable(chip: str | None = None, *, sanitize: bool = False, fallback: bool = False) -> None:
  """Compiles every Pallas kernel that is lowered for the CPU, until `disable()`.

  Args:
    chip: the chip that CPU devices should appear to be, such as `"tpu-v5e"` or `"h100"`.
    sanitize: check kernels for races, uninitialized values and out-of-bounds reads.
      `SMALTI_SANITIZE=1` turns this on as well.
    fallback: run a kernel that cannot be compiled in JAX's interpreter, with a warning,
      instead of raising `UnsupportedError`.
  """
  _choose(_prepare(chip, sanitize, fallback))


def disable() -> None:
  """Leaves kernels to JAX again, and removes the virtual chip."""
  _choose(None)


@contextlib.contextmanager
def enabled(
  chip: str | None = None, *, sanitize: bool = False, fallback: bool = False
) -> Iterator[None]:
  """Like `enable`, in every thread, until the block ends. Then the earlier state returns."""
  layer = _Layer(_prepare(chip, sanitize, fallback))
  try:
    with _lock:
      _layers.append(layer)
      _apply()
    yield
  finally:
    with _lock:
      _layers.remove(layer)
      _apply()


def enable_from_environment() -> None:
  """Follows `SMALTI_CHIP` and `SMALTI_SANITIZE`, unless the program has chosen already.

  JAX swallows a plugin's exceptions, so an error is kept for the first kernel to raise.
  """
  state: settings.State
  try:
    jax_version.require_tested()
    state = _prepare(environment.chip(), sanitize=False, fallback=False)
  except (ValueError, RuntimeError) as error:
    state = settings.Misconfigured(type(error), str(error))
    _install_hook()
  with _lock:
    if not _layers[0].chosen:
      _layers[0].state = state
      _apply()


def _prepare(chip: str | None, sanitize: bool, fallback: bool) -> settings.Settings:
  """Does everything that can fail, before any state changes."""
  jax_version.require_tested()
  sanitize = bool(sanitize) or environment.sanitize()
  result = settings.Settings(chips.lookup(chip), sanitize, bool(fallback))
  _install_hook()
  return result


def _install_hook() -> None:
  from smalti.pallas.integration import (
    hook,
  )  # Imports JAX's private modules: only after the version check.

  with _lock:  # Or two threads could each wrap JAX's rules.
    hook.install()


def _choose(state: settings.State) -> None:
  with _lock:
    _layers[-1].state, _layers[-1].chosen = state, True
    _apply()


def _apply() -> None:
  global _chip_shown
  state = _layers[-1].state
  chip = state.chip if isinstance(state, settings.Settings) else None
  if chip != _chip_shown:
    from smalti.pallas.integration import virtual_chip  # As for the hook.

    virtual_chip.show(chip)
    _chip_shown = chip
  settings.publish(state)
