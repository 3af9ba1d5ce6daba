"""Reads jaxprs and their equations in one spelling, whichever release of JAX traced them."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from jax._src import core, source_info_util
from jax._src.state import types as state_types

from smalti.pallas.compat import sparsecore

_RENAMED = {"core_map": "mpmd_map"}  # Before 0.11.1, the first stays inside a kernel.


def name_of(primitive: Any) -> str:
  """Before 0.12, some names end as the variables that hold their primitives do."""
  renamed = _RENAMED.get(primitive.name) or sparsecore.distinct_name(primitive)
  return renamed or primitive.name.removesuffix("_p")


# A respelling changes an equation's operands and parameters in place, to those that rules name.
_Respelling = Callable[[list[Any], dict[str, Any]], None]


def _scan(operands: list[Any], params: dict[str, Any]) -> None:
  if "ft_in" in params:  # From 0.11, trees of the operands stand in for the two counts.
    params["num_consts"], params["num_carry"] = map(len, params.pop("ft_in").unpack()[:2])
    del params["ft_out"]


def _dma_wait(operands: list[Any], params: dict[str, Any]) -> None:
  if "insert_dummy_device" in params:  # Before 0.12, it is set in a wait for the sending side.
    params.setdefault("is_wait_send", params.pop("insert_dummy_device"))


def _count_as_parameter(operands: list[Any], params: dict[str, Any]) -> None:
  if operands and isinstance(operands[0], core.Literal):  # As it is before 0.11.2.
    params["n"] = int(operands.pop().val)


def _copy_to_smem(operands: list[Any], params: dict[str, Any]) -> None:
  params.setdefault("has_barrier", True)  # Before 0.11.1, each has one.
  params.pop("impl", None)  # In 0.11.0, which instruction makes the copy.


def _custom_fusion(operands: list[Any], params: dict[str, Any]) -> None:
  for tree in "in_tree", "out_tree", "kernel_out_tree":  # Before 0.12, for the fuser's own use.
    params.pop(tree, None)


def _mpmd_map(operands: list[Any], params: dict[str, Any]) -> None:
  if "mesh" in params:  # Those of `core_map`.
    params.update(meshes=(params.pop("mesh"),), jaxprs=(params.pop("jaxpr"),))
    del params["debug_info"]


def _pipeline_body(operands: list[Any], params: dict[str, Any]) -> None:
  params.pop("_explicit_indices", None)  # Before 0.12.1. The number of its inputs tells the same.


_RESPELLINGS: dict[str, _Respelling] = {
  "copy_gmem_to_smem": _copy_to_smem,
  "custom_fusion": _custom_fusion,
  "dma_wait": _dma_wait,
  "mpmd_map": _mpmd_map,
  "pipeline_body": _pipeline_body,
  "scan": _scan,
  **dict.fromkeys(
    ("set_max_registers", "wait_gmem_to_smem", "wait_smem_to_gmem", "wgmma_wait"),
    _count_as_parameter,
  ),
}


def respelled(eqn: Any) -> Any:
  """`eqn` as Smalti's rules read it. JAX itself may not be able to evaluate the result."""
  respell = _RESPELLINGS.get(name_of(eqn.primitive))
  if respell is None:
    return eqn
  operands, params = list(eqn.invars), dict(eqn.params)
  respell(operands, params)
  return eqn.replace(invars=operands, params=params)


def constants_of(jaxpr: Any) -> Sequence[Any]:
  """The values that it holds for its `constvars`. Before 0.11, only a `ClosedJaxpr` holds any."""
  return getattr(jaxpr, "consts", ())


def reads(jaxpr: Any, ref: Any) -> bool:
  """Whether `jaxpr` declares that it reads its input `ref`, or adds to it."""
  return any(e(ref) in jaxpr.effects for e in (state_types.ReadEffect, state_types.AccumEffect))


def writes(jaxpr: Any, ref: Any) -> bool:
  """Whether `jaxpr` declares that it writes its input `ref`, or adds to it."""
  return any(e(ref) in jaxpr.effects for e in (state_types.WriteEffect, state_types.AccumEffect))


def declaring_writes(jaxpr: Any, refs: Iterable[Any]) -> Any:
  """`jaxpr`, with the effect of writing each of its inputs `refs`."""
  effects = {*jaxpr.effects, *map(state_types.WriteEffect, refs)}
  return jaxpr if effects == jaxpr.effects else jaxpr.replace(effects=effects)


def named_axes(sizes: Iterable[tuple[Hashable, int]]) -> contextlib.AbstractContextManager[Any]:
  """Lets what is traced meanwhile name these axes, as it could inside `shard_map`."""
  return core.extend_axis_env_nd(sizes)


@contextlib.contextmanager
def without_inherited_traceback() -> Iterator[None]:
  """Equations that are traced meanwhile get their own lines, and not those of an outer equation."""
  state = source_info_util._source_info_context
  outer = state.context
  state.context = source_info_util.SourceInfo(None, outer.name_stack)
  try:
    yield
  finally:
    state.context = outer


def is_outside_any_trace() -> bool:
  return core.trace_state_clean()
