"""The settings in force. They are part of `jit`'s cache key, so a change retraces."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from smalti.pallas.chips import Chip
from smalti.pallas.frontend.semantics import Semantics


@dataclasses.dataclass(frozen=True)
class Settings:
  """How kernels are compiled while Smalti is on."""

  chip: Chip | None = None
  sanitize: bool = False
  fallback: bool = False
  strict: bool = False

  def __str__(self) -> str:
    """As the arguments of `smalti.enable`."""
    chosen = [f"{name}=True" for name, value in vars(self).items() if value is True]
    return f"({', '.join([f'chip={self.chip and self.chip.name!r}', *chosen])})"

  def semantics(self, params: Mapping[str, Any]) -> Semantics:
    """What a call with these parameters behaves as."""
    if self.strict and self.chip:
      return dataclasses.replace(Semantics.of_chip(params, self.chip), sanitize=True, strict=True)
    return dataclasses.replace(Semantics.of_call(params, self.chip), sanitize=self.sanitize)


@dataclasses.dataclass(frozen=True)
class Misconfigured:
  """Smalti was asked for, wrongly, at a point where nothing could be raised."""

  error_type: type[Exception]
  message: str


State = Settings | Misconfigured | None

# The plugin can start in the middle of a trace, whose result is then cached under the initial
# value. That value is no State, so no later state can reuse the result.
_context = jax.make_user_context("initial")


def current() -> Settings | None:
  """The settings in force, or None if Smalti is off. Raises a deferred configuration error."""
  state = _context.value
  if isinstance(state, Misconfigured):
    raise state.error_type(state.message)
  return state if isinstance(state, Settings) else None


def is_on() -> bool:
  """As `current() is not None`, for code that runs in every trace and so must not raise."""
  return isinstance(_context.value, Settings)


def sanitizes() -> bool:
  state = current()
  return state is not None and state.sanitize


def publish(state: State) -> None:
  """Sets the state for every thread. For `activation` alone, which keeps the chip in step."""
  _context.set_global(state)
