"""Switches Smalti on and off, for the whole process.

The state is a stack. Its base belongs to `enable`, `disable` and the environment; each open
`enabled` block adds a layer. A block removes its own layer wherever that lies, so blocks that
overlap in different threads leave nothing behind. They must agree on the settings, since the
kernels of every thread are compiled with those of the top layer.
"""

import contextlib
import dataclasses
import functools
import os
import threading
import types
from collections.abc import Iterator, Sequence

from smalti.pallas import chips
from smalti.pallas.compat import jax_version
from smalti.pallas.integration import collector, environment, settings


@dataclasses.dataclass(eq=False)
class _Layer:
  state: settings.State = None
  chosen_by: threading.Thread | None = None  # The program outranks the environment.


_lock = threading.RLock()
_layers = [_Layer()]
_hooked = False
_chip_shown: chips.Chip | None = None


def enable(
  chip: str | None = None, *, sanitize: bool = False, fallback: bool = False, strict: bool = False
) -> None:
  """Compiles every Pallas kernel that is lowered for the CPU, until `disable()`.

  Args:
    chip: the chip that CPU devices should appear to be, such as `"tpu-v5e"` or `"h100"`.
    sanitize: check kernels for races, uninitialized values and out-of-bounds reads.
      `SMALTI_SANITIZE=1` turns this on as well.
    fallback: run a kernel that cannot be compiled in JAX's interpreter, with a warning,
      instead of raising `UnsupportedError`.
    strict: refuse what the chip refuses, and round dots as it does, so that a pass means a pass
      there. It needs a chip, and implies `sanitize`. `SMALTI_STRICT=1` turns this on as well.
  """
  _choose(_prepare(chip, sanitize, fallback, strict))


def disable() -> None:
  """Leaves kernels to JAX again, and undoes every change that Smalti has made to it."""
  _choose(None)


@contextlib.contextmanager
def enabled(
  chip: str | None = None, *, sanitize: bool = False, fallback: bool = False, strict: bool = False
) -> Iterator[None]:
  """Like `enable`, in every thread, until the block ends. Then the earlier state returns.

  Raises:
    RuntimeError: another thread is inside a block with other settings, or has enabled the
      sanitizer, which this block would turn off.
  """
  layer = _Layer(_prepare(chip, sanitize, fallback, strict), threading.current_thread())
  with _lock:
    # The base counts only if this block would hide that the sanitizer was asked for.
    hides_sanitizer = _sanitizes(_layers[0].state) and not _sanitizes(layer.state)
    _require_agreement(layer.state, _layers if hides_sanitizer else _layers[1:])
    _layers.append(layer)
  try:
    _apply()
    yield
  finally:
    with _lock:
      _layers.remove(layer)
      _apply()


def enable_from_environment() -> None:
  """Follows `SMALTI_CHIP` and its kin, unless the program has chosen already.

  JAX swallows a plugin's exceptions, so an error is kept for the first kernel to raise.
  """
  state: settings.State
  try:
    fallback = environment.CHECK_FOLDER in os.environ  # A check must get past every kernel.
    state = (
      _prepare(environment.chip(), False, fallback, False)
      if environment.asks_for_smalti()
      else None
    )
  except (ValueError, RuntimeError, Warning) as error:
    state = settings.Misconfigured(type(error), str(error))
  with _lock:
    if _layers[0].chosen_by is None:
      _layers[0].state = state
      _apply()


def _prepare(chip: str | None, sanitize: bool, fallback: bool, strict: bool) -> settings.Settings:
  """Does everything that can fail, before any state changes."""
  jax_version.require_supported()
  strict = bool(strict) or environment.strict()
  sanitize = bool(sanitize) or environment.sanitize() or strict
  result = settings.Settings(chips.lookup(chip), sanitize, bool(fallback), strict)
  if strict and result.chip is None:
    raise ValueError(
      "`strict` (or SMALTI_STRICT) holds kernels to what a chip does, so it needs one. Name one of "
      f"{', '.join(chips.CHIPS)}."
    )
  _hook()
  if strict:
    _admit_kernels_strictly()
  if folder := os.environ.get(environment.CHECK_FOLDER):
    from smalti.pallas.integration import recording  # As for the hook.

    recording.join(folder)
  return result


@functools.cache
def _admit_kernels_strictly() -> None:
  from smalti.pallas.integration import observers, strict  # As for the hook.

  observers.OF_KERNELS.append(strict.admit)


def _hook() -> types.ModuleType:
  """It imports JAX's private modules, so it waits for the check of JAX's version."""
  with collector.paused():
    from smalti.pallas.integration import hook

  return hook


def _choose(state: settings.State) -> None:
  with _lock:
    _require_agreement(state, _layers[1:])
    _layers[-1].state = state
    if len(_layers) == 1:
      _layers[0].chosen_by = threading.current_thread()
    _apply()


def _sanitizes(state: settings.State) -> bool:
  return isinstance(state, settings.Settings) and state.sanitize


def _require_agreement(state: settings.State, layers: Sequence[_Layer]) -> None:
  """Raises if `state` would replace what another running thread has chosen in one of `layers`."""
  for layer in layers:
    thread = layer.chosen_by
    if thread and thread is not threading.current_thread() and thread.is_alive():
      if layer.state != state:
        raise RuntimeError(
          f"Smalti's settings hold for the whole process, and the thread {thread.name!r} is using "
          f"{layer.state or 'none'}, so this thread cannot change them to {state or 'none'}. Give "
          "both the same settings, let them take turns, or use separate processes."
        )


def _apply() -> None:
  global _hooked, _chip_shown
  with _lock:
    state = _layers[-1].state
    chip = state.chip if isinstance(state, settings.Settings) else None
    if state is not None and not _hooked:
      _hook().install()
      _hooked = True
    if chip != _chip_shown:
      from smalti.pallas.integration import virtual_chip  # As for the hook.

      virtual_chip.show(chip)
      _chip_shown = chip
    settings.publish(state)
    if state is None and _hooked:
      _hook().uninstall()
      _hooked = False
