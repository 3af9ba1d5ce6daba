"""Finds the line of the user's code that an equation came from."""

import os

import jax
from jax.extend.core import JaxprEqn

from smalti.xla_spmd.jaxprs import jax_internals

_PARTITIONER = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (_PARTITIONER + os.sep, os.path.dirname(jax.__file__) + os.sep)


def is_users(file: str) -> bool:
  """JAX counts the kernels that it ships as the user's code; here the line of their call is."""
  return not file.startswith(_LIBRARIES) or file.endswith("_test.py")


def locate(eqn: JaxprEqn | None) -> tuple[str, int] | None:
  """Falls back on a library's line, for a library function that is partitioned as it is."""
  lines = list(jax_internals.user_lines(eqn)) if eqn else []
  return next((line for line in lines if is_users(line[0])), lines[0] if lines else None)


def describe(eqn: JaxprEqn | None) -> str:
  found = locate(eqn)
  return f"{found[0]}:{found[1]}" if found else "<unknown line>"
