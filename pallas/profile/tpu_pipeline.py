"""The pipeline that a TPU runs around the steps of a `pallas_call`.

A step starts to fetch the next one's blocks, waits for its own, and computes. Then it starts to
write the outputs that are about to move, and waits for the writes of the step before. A block that
stays where it is, is not copied again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.pallas.check import tiles
from smalti.pallas.profile import skeleton, transfers
from smalti.pallas.profile.assembly import Operand, Register
from smalti.pallas.profile.tasks import Charge, Task, Traffic, Wait


@dataclasses.dataclass(frozen=True, eq=False)
class _Stream:
  """The blocks of one operand."""

  block: ops.Block
  copy: Task
  wait: Wait
  axes: Sequence[int]  # Those of the grid that its index map uses.
  starts: Sequence[Register]  # Of this step's block.
  ready: Register  # When its last copy ends.


class Pipeline:
  def __init__(
    self, compiler: skeleton.Compiler, grid: ops.Grid, single: Collection[ir.Op], chip: tiles.Tpu
  ) -> None:
    """The blocks in `single` have one buffer, so their copies overlap nothing."""
    self._compiler, self._code, self._grid, self._single = compiler, compiler.code, grid, single
    self._chip = chip
    self._blocks = [op for op in grid.step.ops if isinstance(op, ops.Block) and op.result.size]

  def compile(self, firsts: Sequence[Operand], ends: Sequence[Operand]) -> None:
    """For the positions from `firsts` to below `ends`."""
    code = self._code
    lengths = [code.apply("Max", code.apply("Sub", *pair), 0) for pair in zip(ends, firsts)]
    count = code.fold("Mul", lengths)
    with code.when(count):
      ids = list(map(code.variable, firsts))
      streams = list(map(self._stream, self._blocks, self._starts(ids)))
      for stream in streams:
        if not stream.block.output:
          self._move(stream, stream.starts)
      with code.loop(0, count) as step:
        is_last = code.apply("Eq", code.apply("Add", step, 1), count)
        self._step(streams, ids, self._following(ids, firsts, ends), is_last)
      for stream in streams:
        self._compiler.until(stream.ready, stream.wait)

  def _step(
    self,
    streams: Sequence[_Stream],
    ids: Sequence[Register],
    later: Sequence[Operand],
    is_last: Operand,
  ) -> None:
    compiler, code = self._compiler, self._code
    inputs = [stream for stream in streams if not stream.block.output]
    outputs = [stream for stream in streams if stream.block.output]
    starts = dict(zip(streams, self._starts(later)))
    moves = {}
    for stream in streams:
      differs = self._differs(stream, starts[stream], ids, later)
      moves[stream] = code.select(is_last, int(stream.block.output), differs)
    earlier = {stream: code.variable(stream.ready) for stream in streams}

    def move_if_due(stream: _Stream) -> None:
      with code.when(moves[stream]):
        self._move(stream, stream.starts if stream.block.output else starts[stream])

    for stream in inputs:
      if not stream.wait.is_single:
        move_if_due(stream)
    compiler.run(Task("pipeline", self._grid.loc, [Charge(self._grid.loc, "step", 1)]))
    for stream in inputs:
      compiler.until(earlier[stream], stream.wait)
    compiler.region(self._grid.step, ids)
    for stream in streams:
      if stream.block.output or stream.wait.is_single:
        move_if_due(stream)
    for stream in outputs:
      compiler.until(stream.ready if stream.wait.is_single else earlier[stream], stream.wait)
    held = [x for stream in streams for x in stream.starts]
    code.assign([*held, *ids], [*(x for stream in streams for x in starts[stream]), *later])

  def _following(
    self, ids: Sequence[Register], firsts: Sequence[Operand], ends: Sequence[Operand]
  ) -> list[Operand]:
    """The next position in row-major order."""
    code, found = self._code, list[Operand]()
    carry: Operand = 1
    for index, first, end in reversed(list(zip(ids, firsts, ends))):
      moved = code.apply("Add", index, carry)
      carry = code.apply("Eq", moved, end)
      found.insert(0, code.select(carry, first, moved))
    return found

  def _starts(self, ids: Sequence[Operand]) -> list[list[Operand]]:
    wanted = [x for block in self._blocks for x in block.starts]
    flat = iter(self._compiler.evaluate(self._grid.step, ids, wanted))
    return [[next(flat) for _ in block.starts] for block in self._blocks]

  def _differs(
    self,
    stream: _Stream,
    starts: Sequence[Operand],
    ids: Sequence[Operand],
    later: Sequence[Operand],
  ) -> Operand:
    code, block = self._code, stream.block
    pairs = [pair for *pair, x in zip(stream.starts, starts, block.starts) if x.known is None]
    differs = code.fold("Either", [code.apply("Ne", *pair) for pair in pairs])
    if not self._reads_memory(block):
      return differs
    any_axis = code.fold("Either", [code.apply("Ne", ids[a], later[a]) for a in stream.axes])
    assumption = f"the block of `{block.name}` moves whenever a grid index that it uses does"
    return self._compiler.guess(differs, any_axis, assumption, block.loc, block.starts)

  def _reads_memory(self, block: ops.Block) -> bool:
    """Or follows from anything else that may be unknown."""
    sources = self._compiler.slicer.slice(block.starts)
    return not all(x.op is None or _is_exact(x.op) for x in sources)

  def _stream(self, block: ops.Block, starts: Sequence[Operand]) -> _Stream:
    shape, dtype, step = block.result.shape, block.result.dtype.numpy, self._grid.step
    is_tiled = block.space is not ir.Space.SMEM and len(shape) > 1
    is_tiled = is_tiled and block.axes[-2][0] == block.source.rank - 2  # Its rows are not squeezed.
    padding = (
      math.prod(tiles.padded(shape, dtype, self._chip)) / math.prod(shape) if is_tiled else 1
    )
    each, sources = padding * tiles.bits(dtype) / 8, self._compiler.slicer.slice(block.starts)
    axes = [a for a, index in enumerate(step.args) if index in sources]
    repeated = [a for a in range(max(axes, default=0)) if a not in axes]
    traffic = Traffic(
      block.name,
      block.source.size,
      each,
      block.output,
      shape,
      tuple(block.source.shape[dim or 0] for dim, _ in block.axes),
      tuple(a for a in repeated if self._grid.sizes[a].known != 1),
    )
    wait = Wait(f"the {traffic.label}", block.loc, (traffic,), block in self._single)
    copy = transfers.task(block.loc, traffic, each, padding)
    return _Stream(
      block, copy, wait, axes, list(map(self._code.variable, starts)), self._code.variable(0)
    )

  def _move(self, stream: _Stream, starts: Sequence[Operand]) -> None:
    """Copies the part of a block that lies inside its array."""
    compiler, code, block, sizes = self._compiler, self._code, stream.block, list[Operand]()
    for n, (dim, _) in zip(block.result.shape, block.axes):
      assert dim is not None
      if block.source.shape[dim] % n == 0 and block.padding[dim] == (0, 0):
        sizes.append(n)
      else:
        inside = code.apply("Min", code.apply("Sub", block.source.shape[dim], starts[dim]), n)
        assumption = f"no block of `{block.name}` overhangs"
        sizes.append(compiler.guess(inside, n, assumption, block.loc, block.starts))
    end = compiler.start(stream.copy, code.fold("Mul", sizes), compiler.integers.team.device)
    code.assign([stream.ready], [end])


def _is_exact(op: ir.Op) -> bool:
  plain = ("add", "sub", "mul", "div", "rem", "min", "max", "convert")
  is_plain = isinstance(op, ops.Elementwise) and op.kind in plain and not op.args[0].dtype.is_float
  return is_plain or isinstance(op, ops.Constant)
