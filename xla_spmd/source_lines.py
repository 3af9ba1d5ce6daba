"""Finds the line of the user's code that an equation came from."""

import os

from jax.extend.core import JaxprEqn

from smalti.xla_spmd import jax_internals

_PACKAGE = os.path.dirname(__file__) + os.sep


def locate(eqn: JaxprEqn | None) -> tuple[str, int] | None:
  for file, line in jax_internals.user_lines(eqn) if eqn else ():
    if not file.startswith(_PACKAGE) or file.endswith("_test.py"):
      return file, line
  return None


def describe(eqn: JaxprEqn | None) -> str:
  found = locate(eqn)
  return f"{found[0]}:{found[1]}" if found else "<unknown line>"
