"""Runs a kernel on SparseCores, or one that has a body for each of several kinds of core.

A body is lowered once, and what it turns out to use decides how its members run:

    Nothing of each other's     grid(cores, subcores)            on all threads
    Barriers, shared VMEM       grid(cores): fork(subcores)      a thread for each core
    Anything else               fork(cores): fork(subcores)      on one thread
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, counter
from smalti.pallas.compat import sparsecore
from smalti.pallas.compat.sparsecore import CoreKind
from smalti.pallas.frontend import avals, launchers, lowering, peers, refs, scratch, spinning
from smalti.pallas.frontend.sparsecore import (  # noqa: F401
  accesses,
  control,
  dma,
  packing,
  scans,
  subcores,
)
from smalti.pallas.frontend.sparsecore.members import DIALECT, Axis, Member, Replicated

_OFF_CORE = (ir.Space.HBM, ir.Space.ANY, ir.Space.DEVICE, ir.Space.HOST)
# For an argument of the bodies: itself, one for each owner, or None if each member allocates it.
_Argument = lowering.Lowered | Replicated | None


def launch(calls: Sequence[launchers.Call]) -> None:
  """`calls` has one for each body. They differ only in their meshes and jaxprs."""
  first, b = calls[0], calls[0].ctx.b
  for call in calls:
    if sparsecore.kind_of(call.mesh) is None:
      raise avals.Unsupported(f"a {type(call.mesh).__name__} cannot run beside a SparseCore")
  types = [v.aval for v in first.jaxpr.invars]
  owners = [_owner(aval, calls) for aval in types]
  meshes = [*(call.mesh for call in calls), *filter(None, map(sparsecore.owner_of, types))]
  every_axis = {axis.name: axis for mesh in meshes for axis in _axes(mesh)}
  arguments: list[_Argument] = [
    *(_operand(b, x, *owner) for x, owner in zip(first.operands, owners)),
    *(
      _scratch(b, *made, *owner, calls)
      for made, owner in zip(first.scratch, owners[len(first.operands) :])
    ),
  ]
  members = []
  if len(calls) == 1:
    members.append(_run(first, arguments, every_axis, is_alone=True))
  else:
    with b.fork(len(calls), "body") as index:
      for i, call in enumerate(calls):
        with b.when(b.apply("eq", index, i)):
          members.append(_run(call, arguments, every_axis, is_alone=False))
  _let_spins_sleep(b, members)
  for operand, argument, (axes, _) in zip(first.operands, arguments, owners):
    if isinstance(operand, refs.Strided) and math.prod(axis.size for axis in axes) > 1:
      _hand_back(b, operand.value, argument)


def _axes(mesh: Any) -> tuple[Axis, ...]:
  return tuple(Axis(name, size, bool(i)) for i, (name, size) in enumerate(mesh.shape.items()))


def _owner(
  aval: avals.Aval, calls: Sequence[launchers.Call]
) -> tuple[tuple[Axis, ...], CoreKind | None]:
  """The axes along which each has its own of a ref, and the kind of core whose memory it is in."""
  if not avals.is_ref(aval) or aval.memory_space is None:  # A ref that names no space is in HBM.
    return (), None
  mesh = sparsecore.owner_of(aval)
  if avals.memory_space(aval) is ir.Space.VMEM_SHARED:
    sparse = [call.mesh for call in calls if sparsecore.kind_of(call.mesh) is not CoreKind.TC]
    return next((_axes(m)[:1] for m in (mesh, *sparse) if m is not None), ()), None
  if mesh is None and len(calls) == 1 and avals.memory_space(aval) not in _OFF_CORE:
    mesh = calls[0].mesh
  return ((), None) if mesh is None else (_axes(mesh), sparsecore.kind_of(mesh))


def _array(b: Builder, like: ir.Type, axes: Sequence[Axis], name: str, space: ir.Space) -> ir.Value:
  return b.alloc((*(axis.size for axis in axes), *like.shape), like.dtype, name, space)


def _operand(
  b: Builder, operand: lowering.Lowered, axes: tuple[Axis, ...], owner: CoreKind | None
) -> _Argument:
  """XLA holds one count for a semaphore, which each of its owners starts from."""
  if not isinstance(operand, refs.Strided) or math.prod(axis.size for axis in axes) == 1:
    return operand
  cells, buffer = operand.value, memory.buffer(operand.value)
  if buffer.space is not ir.Space.SEMAPHORE:
    return operand
  array = _array(b, cells.type, axes, buffer.name, buffer.space)
  allocation = array.made_by(ops.Alloc)
  assert allocation is not None
  allocation.outlives_call = True
  b.store(array, b.broadcast(b.load(cells), array.shape))
  return Replicated(array, axes, owner)


def _hand_back(b: Builder, operand: ir.Value, argument: _Argument) -> None:
  """For an operand that has several owners on a chip, and is one array here."""
  name = memory.buffer(operand).name
  if isinstance(argument, Replicated):
    counts = b.load(argument.array)
    least, most = (b.reduce(kind, counts, range(len(argument.axes))) for kind in ("min", "max"))
    b.check(
      b.reduce("and", b.apply("eq", least, most), range(least.rank)),
      f"semaphore `{ops.escape(name)}` outlives the kernel with different counts on its cores",
      hint="A CPU device keeps one count for all of them: wait for each signal in this kernel.",
    )
    b.store(operand, least)
  elif operand in memory.written_roots(b.region.walk()):
    raise avals.Unsupported(
      f"`{name}` is in the memory of each of several cores and outlives the kernel, but a CPU "
      "device has one array for it"
    )


def _scratch(
  b: Builder,
  aval: avals.Aval,
  name: str,
  axes: tuple[Axis, ...],
  owner: CoreKind | None,
  calls: Sequence[launchers.Call],
) -> _Argument:
  if not axes:
    return scratch.allocate(b, aval, name)
  if len(calls) == 1 and owner in (None, sparsecore.kind_of(calls[0].mesh)):
    return None
  array = _array(b, avals.tile_type(aval), axes, name, avals.memory_space(aval))
  return Replicated(array, axes, owner)


def _run(
  call: launchers.Call, arguments: Sequence[_Argument], every_axis: dict[Any, Axis], is_alone: bool
) -> Member:
  b, axes, kind = call.ctx.b, _axes(call.mesh), sparsecore.kind_of(call.mesh)
  assert kind is not None
  sizes = [b.index(axis.size) for axis in axes]
  regions = [ir.Region([counter(b.index(0), size)]) for size in sizes]
  position = [region.args[0] for region in regions]
  with b.inside(regions[-1]):
    ids = [b.convert(index, dtypes.I32) for index in position]
    member = Member(
      axes[0].name,
      b.ravel(position, sizes),
      math.prod(axis.size for axis in axes),
      regions[-1],
      kind=kind,
      position=dict(zip(axes, position)),
      every_axis=every_axis,
      core_home=regions[0],
      outside=frozenset(x.value for x in arguments if isinstance(x, refs.Strided)),
    )
    head, regions[-1].ops = regions[-1].ops, []  # It must stay before all that rules put first.
    ctx = call.ctx.replace(
      dialect=DIALECT,
      program_ids=ids,
      num_programs=[b.const(axis.size, dtypes.I32) for axis in axes],
      axis_indices={axis.name: index for axis, index in zip(axes, ids)},
      axis_sizes={axis.name: axis.size for axis in axes},
      state={peers.Core: member},
    )

    def own(argument: _Argument, i: int) -> lowering.Lowered:
      if isinstance(argument, Replicated):
        return refs.Strided(member.view_of(b, argument))
      return argument or scratch.allocate(b, *call.scratch[i - len(call.operands)])

    ctx.lower(call.jaxpr, *(own(argument, i) for i, argument in enumerate(arguments)))
    dma.check_all_awaited(ctx)
    regions[-1].ops[:0] = head
  _reject_foreign_accesses(member)
  if len(regions) > 1:
    _share_vmem(regions[1], regions[0])
  on_threads = is_alone and not _must_take_turns(ctx, member)
  if on_threads:
    _zero_semaphores(regions[-1])
  if len(regions) > 1 and on_threads and not regions[0].ops:
    regions = [dataclasses.replace(regions[1], args=position)]
  elif len(regions) > 1:
    with b.inside(regions[0]):
      b.op(ops.Fork(sizes[1], regions[1], "subcore", is_grid_axis=True))
  if on_threads:
    sizes = sizes[: len(regions[0].args)]
    b.op(ops.Grid(sizes, regions[0], declared=("parallel",) * len(sizes), replayable=True))
  else:
    b.op(ops.Fork(sizes[0], regions[0], is_grid_axis=True))
  return member


def _must_take_turns(ctx: lowering.Context, member: Member) -> bool:
  """Whether its cores may wait for each other, or the race detector is to see them side by side."""
  if ctx.semantics.sanitize or ctx.semantics.interpreter_params or ctx.interface.kernel.collective:
    return True
  walk = list(member.home.walk())
  if member.findings.addresses_peers or any(isinstance(op, ops.BindBarrier) for op in walk):
    return True
  written = memory.written_roots(walk)
  allocated = {op.result for op in (*walk, *member.core_home.ops) if isinstance(op, ops.Alloc)}
  shared = written - allocated
  if any(memory.buffer(root).space is ir.Space.SEMAPHORE for root in shared):
    return True
  return bool(_spins(member.home, _private(member)))


def _private(member: Member) -> set[ir.Value]:
  """The memory that no other member reaches."""
  walk = list(member.home.walk())
  reached = {root for op in walk if isinstance(op, ops.Peer) for root in memory.roots(op.result)}
  return {op.result for op in walk if isinstance(op, ops.Alloc)} - reached


def _spins(region: ir.Region, private: set[ir.Value]) -> list[spinning.Spin]:
  """The loops that go on until another member has written."""
  shared = memory.written_roots(region.walk()) - private
  return [spin for spin in spinning.find(region) if not shared.isdisjoint(spin.polled)]


def _let_spins_sleep(b: Builder, members: Sequence[Member]) -> None:
  if spins := _spins(b.region, set().union(*map(_private, members))):
    head = Builder(ir.Region(), b.loc)
    spinning.instrument(b.region, spins, spinning.counter(head))
    b.region.ops[:0] = head.region.ops


def _share_vmem(subcore: ir.Region, core: ir.Region) -> None:
  """Moves each allocation of shared VMEM to the core, wherever in the body it was asked for."""
  for region in subcore.regions():
    kept = []
    for op in region.ops:
      if isinstance(op, ops.Alloc) and op.space is ir.Space.VMEM_SHARED:
        core.ops.insert(0, op)
      elif not (isinstance(op, ops.Free) and memory.buffer(op.ref).space is ir.Space.VMEM_SHARED):
        kept.append(op)
    region.ops = kept


def _zero_semaphores(member: ir.Region) -> None:
  """A thread runs many members in the same memory, and one may have left a count behind."""
  for region in member.regions():
    old, region.ops = region.ops, []
    b = Builder(region)
    for op in old:
      region.ops.append(op)
      if isinstance(op, ops.Alloc) and op.space is ir.Space.SEMAPHORE:
        b.loc = op.loc
        b.store(op.result, b.const(0, dtypes.I64, op.result.shape))


def _reject_foreign_accesses(member: Member) -> None:
  foreign = member.findings.foreign
  for op in member.home.walk() if foreign else ():
    for ref in (*op.reads, *op.writes):
      while ref not in foreign and (derived := ref.made_by(ops.Derived)):
        ref = derived.source
      if ref in foreign:
        raise ValueError(
          f"{op.loc} uses `{memory.buffer(ref).name}` on a {member.kind}, but it is in the memory "
          f"of a {foreign[ref]}. Another kind of core can only signal it or copy to it."
        )
