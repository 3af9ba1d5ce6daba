"""The fetches and write-backs of a TPU's blocks, as accesses that copies can race with.

A block has one buffer, as in JAX's interpreter. A chip alternates between several, but promises no
number. When the block's index changes, an input is fetched anew and an output is written back.
"""

from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.sanitize import buffers, probes
from smalti.mosaic.sanitize.accesses import Access

_NUMBERS_PER_CORE = 1 << 32


class BlockTransfers:
  """Its generators yield each access while the builder is where that access happens."""

  def __init__(self, kernel: ir.Kernel, shared: set[ir.Value]) -> None:
    """`shared` has the buffers that copies or several members touch."""
    checks, walk = probes.checks_of(kernel), list(kernel.body.walk())
    pipelined = checks.thorough and not checks.every_axis_parallel
    found = [op for op in walk if pipelined and isinstance(op, ops.Block)]
    self._blocks = [op for op in found if op.result in shared or op.source in shared]
    self.written = {op.result for op in self._blocks}
    self.written |= {op.source for op in self._blocks if op.output}
    # A kernel that returns a semaphore leaves its copies for the next to wait for.
    self._hands_over = any(isinstance(op, ops.Alloc) and op.outlives_call for op in walk)
    self._core: Index = 0
    self._ids: Sequence[ir.Value] = ()
    self._last_starts: dict[tuple[ops.Block, int], ir.Value] = {}  # By block and dimension.

  def identity(self, b: Builder, ref: ir.Value) -> list[Index]:
    """As `probes.identity`, but the same for all of a block's positions in its array."""
    block = buffers.root_of(ref).made_by(ops.Block)
    if block is None or block not in self._blocks:
      return probes.identity(b, ref)
    core = b.index(self._core)
    for op in buffers.derivation(ref):
      core = b.add(core, op.distance) if isinstance(op, ops.MemberRef) else core
    assert block.number is not None
    number = b.add(b.mul(core, _NUMBERS_PER_CORE), block.number)
    return [buffers.on_same_peer(b, ref, block.source), number]

  def begin(self, b: Builder, grid: ops.Grid, enclosing: probes.Enclosing) -> None:
    """Before the grid: makes room to remember where each block was."""
    self._ids = grid.step.args
    self._core = next((op.body.args[0] for op in enclosing if isinstance(op, ops.Fork)), 0)
    for block in self._blocks:
      for dim, start in enumerate(block.starts):
        if start.known is None:
          self._last_starts[block, dim] = b.spill(b.const(0, dtypes.I64))

  def on_entry(self, b: Builder, block: ops.Block) -> Iterator[Access]:
    """At the start of a step. A kernel's first fetches are over before any core begins."""
    if block not in self._blocks:
      return
    last, moved = list(block.starts), b.const(0, dtypes.BOOL)
    for dim, start in enumerate(block.starts):
      if cell := self._last_starts.get((block, dim)):
        last[dim] = b.load(cell)
        b.store(cell, start)
        moved = b.apply("or", moved, b.apply("ne", last[dim], start))
    is_first = b.all([b.apply("eq", i, 0) for i in self._ids])
    with b.when(b.all([moved, b.apply("not", is_first)])):
      if block.output:
        yield from _write_back(b, block, last, "the previous step's write-back")
      else:
        yield Access(block.result, True, action="the pipeline's fetch into")
        yield Access(_window(b, block, block.starts), False, action="the pipeline's fetch from")

  def on_exit(self, b: Builder, grid: ops.Grid) -> Iterator[Access]:
    """At the end of a step."""
    outputs = [block for block in self._blocks if block.output and not self._hands_over]
    if outputs:
      is_last = [b.apply("eq", b.add(i, 1), n) for i, n in zip(grid.step.args, grid.sizes)]
      with b.when(b.all(is_last)):
        for block in outputs:
          yield from _write_back(b, block, block.starts, "the final write-back")


def _write_back(
  b: Builder, block: ops.Block, starts: Sequence[ir.Value], what: str
) -> Iterator[Access]:
  yield Access(block.result, False, action=f"{what} of")
  yield Access(_window(b, block, starts), True, action=f"{what} to")


def _window(b: Builder, block: ops.Block, starts: Sequence[ir.Value]) -> ir.Value:
  return b.slice(block.source, starts, block.result.shape, block.axes)
