"""Emits the runtime's operations into a StableHLO module. runtime/handlers.h lists them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from smalti.jaxlib_ext.runtime import _runtime

# How much of an error's message reaches other processes.
_MESSAGE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Place:
  """Where in a module an operation stands.

  Attributes:
    devices: how many run the program.
    one_process: whether they are known to be all in this process.
    mesh: the name of an `sdy.mesh` of all the devices.
    axes: that mesh's axes, with their sizes.
    manual: the axes that `shard_map`s around the place have made manual.
    scopes: the ids of the conditionals and loops around it whose decisions the runtime is told.
  """

  devices: int
  one_process: bool
  mesh: str = ""
  axes: tuple[tuple[str, int], ...] = ()
  manual: frozenset[str] = frozenset()
  scopes: tuple[int, ...] = ()

  @property
  def automatic(self) -> list[str]:
    """The axes over which XLA partitions the code, adding collectives that cannot be seen yet."""
    return [name for name, size in self.axes if size > 1 and name not in self.manual]

  def attributes(self) -> dict[str, ir.Attribute]:
    return {
      "devices": mlir.i64_attr(self.devices),
      "one_process": ir.BoolAttr.get(self.one_process),
      "scopes": ir.DenseI64ArrayAttr.get(self.scopes),
    }

  def automatic_groups(self) -> ir.Attribute:
    """The `replica_groups` whose devices differ along the automatic axes alone."""
    ids = np.arange(self.devices).reshape([size for _, size in self.axes])
    moved = [i for i, (name, _) in enumerate(self.axes) if name in self.automatic]
    size = math.prod(ids.shape[i] for i in moved)
    return _groups(np.moveaxis(ids, moved, range(-len(moved), 0)).reshape(-1, size))


def _groups(ids: np.ndarray) -> ir.Attribute:
  return ir.DenseIntElementsAttr.get(np.ascontiguousarray(ids, np.int64))


def tensor(dtype: Any, *shape: int) -> ir.Type:
  return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(np.dtype(dtype)))


def call(
  place: Place,
  target: str,
  operands: Sequence[ir.Value],
  results: Sequence[ir.Type],
  has_side_effect: bool = True,
) -> list[ir.Value]:
  attributes = {
    "call_target_name": ir.StringAttr.get(target),
    "has_side_effect": ir.BoolAttr.get(has_side_effect),
    "backend_config": ir.StringAttr.get(""),
    "mhlo.backend_config": ir.DictAttr.get(place.attributes()),
  }
  return [*ir.Operation.create("stablehlo.custom_call", results, operands, attributes).results]


def execution_id(place: Place) -> ir.Value:
  type = tensor(np.uint8, _runtime.EXECUTION_ID_BYTES)
  return call(place, "smalti_execution_id", [], [type], has_side_effect=False)[0]


def on_each_device(
  place: Place,
  operands: Sequence[ir.Value],
  results: Sequence[ir.Type],
  build: Callable[..., Sequence[ir.Value]],
) -> Sequence[ir.Value]:
  """`build(*operands)`, with every axis manual and every value whole on each device.

  XLA's partitioner would refuse to replicate a side effect.
  """
  if not place.automatic:
    return build(*operands)
  # Shardy finds the mesh in the shardings, so there must be one.
  passed = [*operands] or [mlir.ir_constant(np.int32(0))]

  def replicated(types: Iterable[ir.Type]) -> ir.Attribute:
    ranks = [type.rank if isinstance(type, ir.RankedTensorType) else 0 for type in types]
    shardings = [f"<@{place.mesh}, [{', '.join(['{}'] * rank)}]>" for rank in ranks]
    return ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(shardings)}]>")

  types = [x.type for x in passed]
  axes = sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name in place.automatic])
  op = sdy.ManualComputationOp(results, passed, replicated(types), replicated(results), axes)
  block = ir.Block.create_at_start(op.body, types)
  with ir.InsertionPoint(block):
    sdy.return_(build(*[*block.arguments][: len(operands)]))
  return [*op.results]


def has_failed(
  place: Place, after: Sequence[ir.Value], groups: Iterable[ir.Attribute | None] = ()
) -> ir.Value:
  """Whether this device knows of an error once `after` is computed, or another in `groups` does."""
  (status,) = call(place, "smalti_status", after, [tensor(np.uint8, 1, 1)])
  for group in groups:
    status = _all_reduce_max(status, _everyone(place) if group is None else group)
  return call(place, "smalti_merge_status", [status], [tensor(bool)])[0]


def share_errors(place: Place, after: ir.Value) -> ir.Value:
  """Tells every device the errors of all, with their messages."""
  (status,) = call(place, "smalti_status", [after], [tensor(np.uint8, 1, _MESSAGE_BYTES)])
  type = tensor(np.uint8, place.devices, _MESSAGE_BYTES)
  gather = stablehlo.AllGatherOp([type], [status], 0, _everyone(place), **_across_devices())
  return call(place, "smalti_merge_status", gather.results, [tensor(bool)])[0]


def _everyone(place: Place) -> ir.Attribute:
  return _groups(np.arange(place.devices)[None])


def _across_devices() -> dict[str, Any]:
  channel = stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE)  # As JAX's collectives.
  return {"channel_handle": channel, "use_global_device_ids": ir.BoolAttr.get(True)}


def _all_reduce_max(x: ir.Value, groups: ir.Attribute) -> ir.Value:
  op = stablehlo.AllReduceOp([x.type], [x], groups, **_across_devices())
  block = op.regions[0].blocks.append(tensor(np.uint8), tensor(np.uint8))
  with ir.InsertionPoint(block):
    stablehlo.return_([stablehlo.maximum(*block.arguments)])
  return op.result
