"""Where a kernel runs among cores and devices, and how it reaches a ref on another of them."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import arguments, refs, semaphores
from smalti.pallas.frontend.lowering import Context


@dataclasses.dataclass(frozen=True)
class Core:
  """One of the cores that run a kernel together. A context's state has it under this class."""

  axis_name: Hashable
  index: Index
  count: int
  home: ir.Region  # What is allocated at its head is this core's own, throughout the call.

  @property
  def axes(self) -> Mapping[Hashable, int]:
    """Those of cores that a `device_id` may name, with their sizes."""
    return {self.axis_name: self.count}

  def describe_wait(self) -> tuple[str, list[Index]]:
    """The start of a message, and its values."""
    return ("core {} waits", [self.index]) if self.count > 1 else ("a wait", [])

  def reach(
    self, b: Builder, ref: ir.Value, named: Mapping[Hashable, ir.Value], core_index: ir.Value | None
  ) -> ir.Value:
    """`ref` on the core that `core_index` names, or the positions `named` along `axes`."""
    index = named.get(self.axis_name, core_index)
    if index is None:
      return ref
    check_range(b, index, self.count, "core index", f"a kernel on {self.count} core(s)")
    if self.count == 1:
      return ref
    return b.value(ops.MemberRef(ref, b.sub(b.index(index), b.index(self.index))), ref.type)


def core(ctx: Context) -> Core:
  return ctx.state.get(Core) or Core(None, 0, 1, ctx.interface.kernel.body)


def allocate_for_call(ctx: Context, type: ir.Tile, name: str, space: ir.Space) -> ir.Value:
  """Memory of this core that lasts for the whole call, wherever in the kernel it is asked for."""
  b = Builder(ir.Region(), ctx.b.loc)
  ref = b.alloc(type.shape, type.dtype, name, space)
  core(ctx).home.ops[:0] = b.region.ops
  return ref


def register(ctx: Context, type: ir.Tile, name: str, space: ir.Space = ir.Space.STATE) -> ir.Value:
  """State of this core's hardware, zero at first. The same type and name give the same ref."""
  home, wanted = core(ctx).home, ir.Ref(type.shape, type.dtype)
  for op in home.ops:
    if isinstance(op, ops.Alloc) and (op.name, op.result.type) == (name, wanted):
      return op.result
  b = Builder(ir.Region(), ctx.b.loc)
  ref = b.alloc(type.shape, type.dtype, name, space)
  b.store(ref, b.const(0, type.dtype, type.shape))
  home.ops[:0] = b.region.ops
  return ref


def axis_index(ctx: Context, name: Hashable) -> ir.Value:
  """The position along an axis of the grid, of the kernel's mesh, or of `shard_map`'s."""
  if name in ctx.axis_indices:
    return ctx.axis_indices[name]
  sizes = _device_axes()
  if name not in sizes:
    raise NameError(f"{ctx.b.loc} names the axis {name!r}, which no mesh or grid around it has.")
  if sizes[name] == 1:
    return ctx.b.const(0, dtypes.I32)
  aval = jax.core.ShapedArray((), np.dtype(np.int32))
  operand = ctx.interface.extra_input(f"axis {name!r}", aval, lambda: jax.lax.axis_index(name))
  index = ctx.b.load(operand)
  index.bounds = 0, sizes[name] - 1
  return index


def _device_axes() -> dict[Hashable, int]:
  mesh = jax.sharding.get_abstract_mesh()
  return dict(mesh.shape) if mesh.manual_axes else {}


def address(ctx: Context, device_id: Any, id_type: Any, core_index: Any = None) -> refs.Rebase:
  """What takes a ref here to the same ref on the device and core that the arguments name."""
  arguments.require_scalars(ctx.b, device_id=device_id, core_index=core_index)
  b, own, device = ctx.b, core(ctx), None
  position: dict[Hashable, ir.Value] = {}
  if isinstance(device_id, Mapping):
    named = _by_axis(ctx, device_id)
    position = {name: named.pop(name) for name in own.axes if name in named}
    if position and core_index is not None:
      raise ValueError(f"{b.loc} names a core both in `device_id` and in `core_index`.")
    if unknown := [name for name in named if name not in _device_axes()]:
      raise ValueError(f"`device_id` at {b.loc} has {unknown[0]!r}, no axis of devices or cores.")
    if named:
      device = _logical_id(ctx, [named.get(n) or axis_index(ctx, n) for n in _device_axes()])
  elif coordinates := jax.tree.leaves(device_id):
    is_logical = id_type.name == "LOGICAL" or (len(coordinates) == 1 and not _device_axes())
    device = b.index(coordinates[0]) if is_logical else _logical_id(ctx, coordinates)

  def rebase(ref: ir.Value) -> ir.Value:
    ref = own.reach(b, ref, position, core_index)
    if device is None:
      return ref
    ctx.interface.kernel.collective = True
    return b.value(ops.RemoteRef(ref, device, message="a remote copy or signal"), ref.type)

  return rebase


def _by_axis(ctx: Context, device_id: Mapping[Any, ir.Value]) -> dict[Hashable, ir.Value]:
  """A key that is a tuple of names stands for those axes together, in row-major order."""
  named: dict[Hashable, ir.Value] = {}
  sizes = {**_device_axes(), **core(ctx).axes}
  for key, index in device_id.items():
    names = key if isinstance(key, tuple) else (key,)
    named.update(zip(names, ctx.b.unravel(ctx.b.index(index), [sizes.get(n, 1) for n in names])))
  return named


def _logical_id(ctx: Context, coordinates: list[ir.Value]) -> ir.Value:
  b, sizes = ctx.b, _device_axes()
  if len(coordinates) != len(sizes):
    raise ValueError(
      f"`device_id` at {b.loc} has {len(coordinates)} coordinate(s), and the mesh of "
      f"{math.prod(sizes.values())} device(s) has the axes {tuple(sizes)}."
    )
  for index, (name, size) in zip(coordinates, sizes.items()):
    check_range(b, index, size, "device id", ops.escape(f"the axis {name!r} of size {size}"))
  return b.ravel([b.index(i) for i in coordinates], list(sizes.values()))


def check_range(b: Builder, index: ir.Value, size: int, what: str, among: str) -> None:
  index = b.index(index)
  inside = b.all([b.apply("ge", index, 0), b.apply("lt", index, size)])
  b.check(inside, f"{what} {{}} is out of bounds for {among}", [index])


def wait(
  ctx: Context, semaphore: refs.Ref, at_least: Index, decrement: Index, purpose: str = ""
) -> None:
  """A wait that names its core and semaphore in a deadlock error. The runtime adds the device."""
  (who, cores), cell = core(ctx).describe_wait(), semaphores.cell(semaphore)
  what, indices = semaphores.describe(ctx.b, cell)
  semaphores.wait(ctx.b, cell, at_least, decrement, f"{who} on {what}{purpose}", [*cores, *indices])
