"""Reads from a block's index map how a grid axis moves through its array."""

import inspect
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend import core
from jax.extend.core import Jaxpr

from smalti.jaxlib_ext.jaxprs.grids import Tiling

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def tiling(mapping: Any, axis: int, steps: int) -> Tiling | None:
  """The dimension whose blocks the `steps` of `axis` take one by one, if there is one."""
  jaxpr = mapping.index_map_jaxpr
  if len(jaxpr.outvars) != len(mapping.block_shape):
    return None
  for dim, (block, size) in enumerate(zip(mapping.block_shape, mapping.array_aval.shape)):
    if not isinstance(block, pl.Blocked | pl.Squeezed):
      continue
    length = block.block_size if isinstance(block, pl.Blocked) else 1
    if length and -(-size // length) == steps and _returns_input(jaxpr, dim, axis):
      return Tiling(dim, length)
  return None


def revisits(grid: Any, axis: int) -> str | None:
  """An obstacle, if an outer axis makes `axis` walk the same blocks of some result again.

  A chip does not fetch them again. A device with a single step would hide that bug.
  """
  for mapping in grid.block_mappings[grid.num_inputs :]:
    jaxpr, dims = mapping.index_map_jaxpr, range(len(mapping.block_shape))
    repeats = any(
      n != 1 and not reads_input(jaxpr, dims, a) for a, n in enumerate(grid.grid[:axis])
    )
    if repeats and reads_input(jaxpr, dims, axis):
      return "comes back to blocks of a result that it has left"
  return None


def reads_input(jaxpr: Jaxpr, outputs: Collection[int], argument: int) -> bool:
  tainted = {jaxpr.invars[argument]}
  for eqn in jaxpr.eqns:
    if any(isinstance(v, core.Var) and v in tainted for v in eqn.invars):
      tainted.update(eqn.outvars)
  chosen = (v for n, v in enumerate(jaxpr.outvars) if n in outputs)
  return any(isinstance(v, core.Var) and v in tainted for v in chosen)


def _returns_input(jaxpr: Jaxpr, output: int, argument: int) -> bool:
  """Whether an index map returns one of its arguments unchanged, up to `+ 0`, `* 1` and `// 1`."""
  producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
  atom = jaxpr.outvars[output]
  while not isinstance(atom, core.Literal) and atom in producers:
    eqn = producers[atom]
    name, args = eqn.primitive.name, eqn.invars
    if name == "convert_element_type" and eqn.params["new_dtype"] in (np.int32, np.int64):
      atom = args[0]
    elif name == "jit" and _is_floor_divide(eqn.params["jaxpr"]) and _equals(args[-1], 1):
      atom = args[0]
    elif name in _NEUTRAL and _equals(args[1], _NEUTRAL[name]):
      atom = args[0]
    elif name in ("add", "mul") and _equals(args[0], _NEUTRAL[name]):
      atom = args[1]
    else:
      return False
  return atom is jaxpr.invars[argument]


def _is_floor_divide(jaxpr: Any) -> bool:
  """Whether it is that of `jax.numpy`, and not a user's function of the same name."""
  file = inspect.getfile(inspect.unwrap(jnp.floor_divide))
  return (jaxpr.jaxpr.debug_info.func_src_info or "").startswith(f"floor_divide at {file}:")


def _equals(atom: Any, number: int) -> bool:
  return isinstance(atom, core.Literal) and atom.val == number
