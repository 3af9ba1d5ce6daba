"""Tells a lowering rule which of its equation's results nothing uses."""

import sys
import types
import weakref
from typing import Any

from jax._src import core
from jax._src.interpreters import mlir

_used: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()  # By jaxpr.


def of_kernel(kernel: Any) -> frozenset[int]:
  """For the call of the jaxpr `kernel` that is being lowered, where it stands and not from a cache.

  JAX does not show a rule its equation, so that is taken from the frame which walks the jaxpr.
  """
  frame: types.FrameType | None = sys._getframe()
  while frame is not None and frame.f_code is not mlir.jaxpr_subcomp.__code__:
    frame = frame.f_back
  variables = frame.f_locals if frame else {}
  jaxpr, eqn = variables.get("jaxpr"), variables.get("eqn")
  if jaxpr is None or eqn is None or eqn.params.get("jaxpr") is not kernel:
    return frozenset()
  if jaxpr not in _used:
    atoms = [*jaxpr.outvars, *(x for each in jaxpr.eqns for x in each.invars)]
    _used[jaxpr] = {x for x in atoms if not isinstance(x, core.Literal)}
  return frozenset(i for i, x in enumerate(eqn.outvars) if x not in _used[jaxpr])
