"""The core or subcore that runs a body, and how it reaches the memory of the others.

What one body allocates is in the frame of each of its members, and a peer's is a `MemberRef` away.
What several bodies name is one array, with a leading dimension for each axis of its owners' mesh.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.compat.sparsecore import CoreKind
from smalti.pallas.frontend import avals, lowering, peers

DIALECT = "sparsecore"


@dataclasses.dataclass(frozen=True)
class Axis:
  name: Hashable
  size: int
  of_subcores: bool = False

  @property
  def noun(self) -> str:
    return "subcore" if self.of_subcores else "core"


@dataclasses.dataclass(frozen=True)
class Replicated:
  """A ref of which each position along `axes` has its own."""

  array: ir.Value
  axes: tuple[Axis, ...]
  owner: CoreKind | None  # None if each kind of subcore may use it.


@dataclasses.dataclass
class Findings:
  """What lowering a body has shown of how its members depend on each other."""

  addresses_peers: bool = False
  barrier: ir.Value | None = None
  # For each copy with no semaphore at all: a ref of where its last one ends in the stream of those.
  unsignalled: list[ir.Value] = dataclasses.field(default_factory=list)
  # The refs of another kind of core, of which the body has not said whose it means.
  foreign: dict[ir.Value, CoreKind] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member(peers.Core):
  """Its `index` counts the members of all its mesh's cores."""

  kind: CoreKind
  position: Mapping[Axis, ir.Value]  # Along its own mesh's axes: the core's, then the subcore's.
  every_axis: Mapping[Hashable, Axis]  # Of all the call's meshes.
  core_home: ir.Region  # What is allocated at its head is shared by the subcores of a core.
  outside: frozenset[ir.Value]  # The buffers that all share.
  views: dict[ir.Value, Replicated] = dataclasses.field(default_factory=dict)
  findings: Findings = dataclasses.field(default_factory=Findings)

  @property
  def axes(self) -> Mapping[Hashable, int]:
    return {name: axis.size for name, axis in self.every_axis.items()}

  @property
  def subcore_axis(self) -> Axis:
    return list(self.position)[1]

  def describe_wait(self) -> tuple[str, list[Index]]:
    return f"a {self.kind} waits", []

  def view_of(self, b: Builder, shared: Replicated) -> ir.Value:
    """This member's own of `shared`, or a stand-in that only `reach` makes usable."""
    view = _part(b, shared, [self.position.get(axis, b.index(0)) for axis in shared.axes])
    self.views[view] = shared
    if shared.owner not in (None, self.kind):
      self.findings.foreign[view] = shared.owner
    return view

  def reach(
    self, b: Builder, ref: ir.Value, named: Mapping[Hashable, ir.Value], core_index: ir.Value | None
  ) -> ir.Value:
    if shared := self.views.get(ref):
      there = self._target(b, shared.axes, named, core_index)
      if missing := [axis.name for axis in shared.axes if axis not in there and axis.size > 1]:
        raise ValueError(
          f"{b.loc} reaches `{memory.buffer(ref).name}` from a {self.kind}, so its `device_id` "
          f"must have the axis {missing[0]!r}."
        )
      return _part(b, shared, [there.get(axis, b.index(0)) for axis in shared.axes])
    if ref in self.outside:
      return ref
    if isinstance(ref.op, ops.Derived) and not isinstance(ref.op, ops.Buffer):
      source = self.reach(b, ref.op.source, named, core_index)
      moved = source is not ref.op.source
      return b.value(dataclasses.replace(ref.op, source=source), ref.type) if moved else ref
    is_shared = memory.buffer(ref).space is ir.Space.VMEM_SHARED
    axes = tuple(self.position)[: 1 if is_shared else None]
    there = self._target(b, axes, named, core_index)
    for depth, axis in enumerate(reversed(axes)):
      if there[axis] is not self.position[axis] and axis.size > 1:
        self.findings.addresses_peers = True
        distance = b.sub(there[axis], self.position[axis])
        ref = b.value(ops.MemberRef(ref, distance, depth=depth), ref.type)
    return ref

  def _target(
    self,
    b: Builder,
    axes: tuple[Axis, ...],
    named: Mapping[Hashable, ir.Value],
    core_index: ir.Value | None,
  ) -> dict[Axis, ir.Value]:
    """Along each of `axes`, the position that is named, or else this member's if it has one."""
    there = {axis: self.position[axis] for axis in axes if axis in self.position}
    for axis in axes:
      index = named.get(axis.name, None if axis.of_subcores else core_index)
      if index is not None:
        among = f"a kernel on {axis.size} {axis.noun}(s)"
        peers.check_range(b, index, axis.size, f"{axis.noun} index", among)
        there[axis] = b.index(index)
    return there


def _part(b: Builder, shared: Replicated, position: list[ir.Value]) -> ir.Value:
  """Always a new view, even of an array that has a single owner."""
  array, count = shared.array, len(position)
  starts = [*position, *[b.index(0)] * (array.rank - count)]
  axes = tuple((d, 1) for d in range(count, array.rank))
  return b.value(ops.View(array, starts, axes), ir.Ref(array.shape[count:], array.dtype))


def vector_subcore(ctx: lowering.Context) -> Member:
  member = peers.core(ctx)
  if not isinstance(member, Member) or member.kind is not CoreKind.SC_VECTOR_SUBCORE:
    raise avals.Unsupported("only a kernel on a `VectorSubcoreMesh` can do this")
  return member
