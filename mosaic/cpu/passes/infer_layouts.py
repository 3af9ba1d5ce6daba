"""Chooses the dimension along the lanes of each nest, and the minor dimension of each buffer.

The choices are made together by the layout solver: a nest that walks a buffer against its grain
pays for a transpose. Sets each nest's `layout` and each free buffer's `strides`.

    %t = alloc();  nest():  write(%t, ...);  nest():  write(%o, read(transposed view of %t))
becomes
    %t = alloc() {strides=(1, 64)};  nest() {lanes along 0}: ...;  nest() {lanes along 1}: ...
"""

import math

from smalti.mosaic import ir, layout
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import caches, cost
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.cpu.ops import Matmul, Nest, Read
from smalti.mosaic.ir import ops

# These work with any strides. Whatever else takes a ref may count on those that it has now.
_FOLLOW_STRIDES = (ops.Access, ops.View, Matmul)
_TRANSPOSE_COST = 4  # For each register, in the units of `cost`.
_HORIZONTAL_COST = 10  # Of reducing across a register's lanes.


def run(kernel: ir.Kernel, target: Target) -> None:
  solver = layout.Solver()
  buffers = {ref: _buffer_variable(solver, ref) for ref in _free_buffers(kernel.body)}
  nests: dict[Nest, int] = {}
  for op in kernel.body.walk():
    if isinstance(op, Nest):
      nests[op] = _nest_variable(solver, op, buffers, target)
    elif isinstance(op, Matmul):
      for ref in op.out, op.rhs:  # The result and the panels are walked along their rows.
        rows = solver.variable([_along(ref.rank, ref.rank - 1, 2)], location=op.loc)
        _relate(solver, ref, rows, buffers, weight=ref.size * op.lhs.shape[0])
  layouts = solver.solve().layouts
  for ref, variable in buffers.items():
    memory.buffer(ref).strides = caches.strides(ref, layouts[variable].lane_dim)
  for nest, variable in nests.items():
    nest.chosen_layout = layouts[variable]


def _along(rank: int, dim: int | None, lanes: int) -> layout.Layout:
  return layout.simd(rank, dim, lanes, [1] * rank)


def _long_dims(shape: ir.Shape) -> list[int]:
  """Minor first, which is how ties are settled."""
  return [d for d in reversed(range(len(shape))) if shape[d] > 1]


def _free_buffers(body: ir.Region) -> list[ir.Value]:
  """The allocations whose strides nothing depends on."""
  fixed = {
    root
    for op in body.walk()
    if not isinstance(op, _FOLLOW_STRIDES)
    for ref in op.operands
    if ref.is_ref
    for root in memory.roots(ref)
  }
  allocs = (op.result for op in body.walk() if isinstance(op, ops.Alloc) and op.strides is None)
  return [ref for ref in allocs if ref not in fixed and len(_long_dims(ref.shape)) > 1]


def _buffer_variable(solver: layout.Solver, ref: ir.Value) -> int:
  candidates = [_along(ref.rank, d, 2) for d in _long_dims(ref.shape)]
  return solver.variable(candidates, location=memory.definition(ref).loc)


def _nest_variable(
  solver: layout.Solver, nest: Nest, buffers: dict[ir.Value, int], target: Target
) -> int:
  shape, body = nest.shape, nest.body
  dims = _long_dims(shape)
  if not dims:
    return solver.variable([_along(len(shape), None, 1)], location=nest.loc)
  if any(isinstance(op, ops.Scatter) for op in body.ops):
    dims = dims[:1]  # A scatter's elements may collide, so they go in row-major order.
  # Indices are left out: they are wide, but most are only used to compute addresses.
  moved = [x.dtype for op in body.ops for x in op.operands if x.is_ref]
  computed = [v.dtype for op in body.ops if not isinstance(op, Read) for v in op.results]
  widths = [t.itemsize for t in moved] + [4 if t.is_float else min(4, t.itemsize) for t in computed]
  full = target.vector_bytes // max(widths)
  candidates, costs = [], []
  for d in dims:
    lanes = min(full, 1 << (shape[d] - 1).bit_length())
    registers = math.prod(shape) // shape[d] * -(-shape[d] // lanes)
    each = cost.of_element(nest) + sum(_access_cost(op, d, lanes, buffers) for op in nest.accesses)
    across = [op for op in nest.reductions if d in op.dims]
    kept = sum(math.prod(n for i, n in enumerate(shape) if i not in op.dims) for op in across)
    candidates.append(_along(len(shape), d, lanes))
    costs.append(registers * each + kept * _HORIZONTAL_COST)
  variable = solver.variable(candidates, costs, location=nest.loc)
  for op in nest.accesses:
    ref = op.ref
    touched = math.prod(n for n, stride in zip(shape, memory.strides(ref)) if stride != 0)
    _relate(solver, ref, variable, buffers, weight=_TRANSPOSE_COST * touched / full)
  return variable


def _access_cost(op: ops.Access, dim: int, lanes: int, buffers: dict[ir.Value, int]) -> int:
  """What one register of an access costs, as far as the choice for its buffer cannot help."""
  base, where = memory.locate(op.ref)
  if base in buffers:
    return 1 if where.axes[dim][1] in (0, 1) else lanes
  strides = memory.strides(op.ref)
  return 1 if strides[dim] in (0, 1) else _TRANSPOSE_COST if 1 in strides else lanes


def _relate(
  solver: layout.Solver, ref: ir.Value, walker: int, buffers: dict[ir.Value, int], weight: float
) -> None:
  base, where = memory.locate(ref)
  if base in buffers:
    walked = {dim: d for d, (dim, step) in enumerate(where.axes) if step == 1}
    relation = layout.Relation.accessed([walked.get(dim) for dim in range(base.rank)])
    solver.relate(
      buffers[base], walker, relation, weight=weight, location=memory.definition(ref).loc
    )
