"""Finds the line of the user's code that an equation came from."""

import functools
import os
import pathlib
import sysconfig

import jax
from jax.extend.core import JaxprEqn

from smalti.xla_spmd.jaxprs import jax_internals

_PARTITIONER = os.path.dirname(os.path.dirname(__file__))
_OWN = (_PARTITIONER, os.path.dirname(jax.__file__), sysconfig.get_path("stdlib"))


@functools.cache
def is_users(file: str) -> bool:
  """Whether `file` is no part of Python, JAX, the partitioner, or any package that is installed.

  JAX counts the kernels that it ships as the user's code; here the line of their call is.
  """
  path = pathlib.Path(file)
  if file.endswith("_test.py"):
    return True
  if file.startswith("<frozen ") or any(map(path.is_relative_to, _OWN)):
    return False
  return not any(_is_installed(folder) for folder in path.parents)


@functools.cache
def _is_installed(folder: pathlib.Path) -> bool:
  """Whether `folder` is a package that an installer has recorded in the folder above it."""
  records = (
    record.read_text(errors="replace") for record in folder.parent.glob("*.dist-info/RECORD")
  )
  in_site = folder.parent.name in ("site-packages", "dist-packages")
  return in_site or any(f"\n{folder.name}/" in f"\n{text}" for text in records)


def locate(eqn: JaxprEqn | None) -> tuple[str, int] | None:
  """Falls back on a library's line, for a library function that is partitioned as it is."""
  lines = list(jax_internals.user_lines(eqn)) if eqn else []
  return next((line for line in lines if is_users(line[0])), lines[0] if lines else None)


def describe(eqn: JaxprEqn | None) -> str:
  found = locate(eqn)
  return f"{found[0]}:{found[1]}" if found else "<unknown line>"
