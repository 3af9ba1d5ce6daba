"""Computes a product inside the one short nest that reads it, a tile of accumulators at a time.

The product then never goes to memory, and the nest's own accesses overlap with multiply-adds.

    %t = alloc();  matmul(%t, %a, %panels);  nest():  write(%o, mul(read(%t), read(%scale)))
becomes
    nest():  write(%o, mul(dot_element(%a, %panels), read(%scale)))
"""

from collections.abc import Iterator, Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.cpu import cost
from smalti.mosaic.cpu.ops import DotElement, Matmul, Nest, Position, Read, Write
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.passes import simplify

_IN_ANY_ORDER = (ops.Constant, ops.Elementwise, Position, Read, Write)


def run(kernel: ir.Kernel) -> None:
  pairs = [pair for region in kernel.body.regions() for pair in _pairs(region)]
  users = memory.users(kernel.body) if pairs else {}
  fused = set()
  for matmul, nest in pairs:
    if (read := _only_read(matmul, nest, users)) and _fits_the_tiles(nest, matmul):
      _fuse(matmul, nest, read)
      fused.add(matmul)
  if fused:
    rewrite.rewrite(kernel.body, lambda _, op: [] if op in fused else None)
    simplify.drop_dead_code(kernel)


def _pairs(region: ir.Region) -> Iterator[tuple[Matmul, Nest]]:
  """Each matmul that can wait until the end of a nest that reads its result, with that nest."""
  matmul = None
  for op in region.ops:
    if isinstance(op, Matmul):
      matmul = op if op.accumulate.known == 0 and op.out.made_by(ops.Alloc) else None
    elif matmul:
      walk = list(op.walk())
      is_clobbered = not memory.written_roots(walk).isdisjoint(memory.read_roots([matmul]))
      if is_clobbered or any(inner.synchronizes for inner in walk):
        matmul = None
      elif isinstance(op, Nest) and matmul.out in memory.read_roots(walk):
        yield matmul, op
        matmul = None


def _only_read(
  matmul: Matmul, nest: Nest, users: Mapping[ir.Value, Sequence[ir.Op]]
) -> Read | None:
  """The access of `nest` that takes the result element for element, if nothing else uses that."""
  match users[matmul.out]:
    case [_, Read() as read] if read in nest.body.ops:
      if memory.locate(read.ref) == (matmul.out, IndexMap.identity(matmul.out.shape)):
        return read
  return None


def _fits_the_tiles(nest: Nest, matmul: Matmul) -> bool:
  return (
    (nest.layout.lane_dim, nest.layout.lanes) == (1, matmul.layout.lanes)
    and cost.of_element(nest) <= cost.MEMORY_BOUND  # Its code is repeated for each register.
    and all(isinstance(op, _IN_ANY_ORDER) for op in nest.body.ops)
    and all(memory.strides(op.ref)[1] in (0, 1) for op in nest.accesses)
  )


def _fuse(matmul: Matmul, nest: Nest, read: Read) -> None:
  b = Builder(ir.Region(), matmul.loc)
  operands = matmul.lhs, matmul.rhs, matmul.upcoming
  element = DotElement(*operands, matmul.product, matmul.masked, matmul.wanted)
  rewrite.substitute(nest.body, {read.result: b.value(element, read.result.type)})
  nest.body.ops = [element, *(op for op in nest.body.ops if op is not read)]
  nest.chosen_layout, nest.order = matmul.layout, (0, 1)
