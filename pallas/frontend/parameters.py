"""Holds a rule to the parameters that it names, so that a new one in JAX is never lost silently."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from smalti.mosaic.ir import errors
from smalti.pallas.frontend import avals


@dataclasses.dataclass(frozen=True)
class Parameters:
  """What is known of the parameters of a primitive, or of the fields of one of JAX's records."""

  used: frozenset[str]
  required: frozenset[str] = frozenset()  # Those of `used` that every release of JAX has.
  ignored: frozenset[str] = frozenset()  # These cannot change a result.
  assumed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Known at one value only.

  @staticmethod
  def of(
    function: Callable[..., Any], takes: str, ignores: str, assumes: Mapping[str, Any]
  ) -> Parameters:
    """The keyword-only parameters of `function`, and those that `lowering.rule` was given."""
    declared = inspect.unwrap(function)
    code = declared.__code__  # For all the rules, `inspect.signature` would take 10 ms.
    named = frozenset(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
    if not takes and code.co_flags & inspect.CO_VARKEYWORDS:
      raise errors.CompilerBug(
        f"The rule `{function.__name__}` would take any parameter. Name each in its signature, "
        "or in `takes`, `ignores` or `assumes`."
      )
    return Parameters(
      used=named.union(takes.split()),
      required=named.difference(declared.__kwdefaults__ or ()),
      ignored=frozenset(ignores.split()),
      assumed=assumes,
    )

  def select(self, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `given` that are used. Raises `Unsupported` for any that is not known."""
    for name, value in given.items():
      if name in self.assumed:
        if value != self.assumed[name]:
          raise avals.Unsupported(f"`{name}` must be {self.assumed[name]!r}, not {value!r}")
      elif name not in self.used and name not in self.ignored:
        raise avals.Unsupported(f"Smalti does not know the parameter `{name}`")
    if missing := self.required - given.keys():
      raise avals.Unsupported(f"this release of JAX gives it no parameter `{min(missing)}`")
    return {name: value for name, value in given.items() if name in self.used}


def require_known_fields(record: Any, known: str) -> None:
  """Refuses one of JAX's dataclasses if a field that `known` does not name is off its default."""
  for field in dataclasses.fields(record):
    if field.name not in known.split() and getattr(record, field.name) != field.default:
      name = f"{type(record).__name__}.{field.name}"
      raise avals.Unsupported(f"Smalti does not know the parameter `{name}`")
