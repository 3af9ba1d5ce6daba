"""Makes the refs that a step of a `pallas_call` gets: a block of each array, or the array itself.

                  An input's block             An output's block
A TPU, and        a copy, fetched when it      undefined once it has moved, even if
Mosaic GPU        moves; writes stay in it     an input is aliased to it
Triton            the array itself             the array itself
`interpret=True`  a copy, made and written     the same; but an aliased pair is written
                  back at every step           back from the input, if that is written
The CPU           as on a TPU                  a copy, fetched when it moves
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.compat import indexing, jaxprs
from smalti.pallas.frontend import lowering, refs
from smalti.pallas.frontend.refs import clipped
from smalti.pallas.frontend.semantics import Semantics, Target

# Refs in these spaces are the arrays themselves, wherever that makes a difference to a chip.
_DIRECT_SPACES = (ir.Space.ANY, ir.Space.HBM, ir.Space.HOST, ir.Space.GMEM)
_OUTPUT_CONTENTS = {
  Target.MOSAIC_TPU: ops.Contents.UNDEFINED,
  Target.MOSAIC_GPU: ops.Contents.UNDEFINED,
  Target.TPU_INTERPRETER: ops.Contents.PREVIOUS,
}


@dataclasses.dataclass(frozen=True)
class Use:
  """What a kernel does with one of its arguments."""

  reads: bool
  writes: bool

  @staticmethod
  def of(jaxpr: Any, argument: Any) -> "Use":
    return Use(jaxprs.reads(jaxpr, argument), jaxprs.writes(jaxpr, argument))

  def sees(self, other: "Use") -> bool:
    """Whether it matters if the two share their memory."""
    return other.writes and (self.reads or self.writes)


@dataclasses.dataclass(frozen=True)
class Argument:
  name: str
  space: ir.Space
  array: ir.Value
  block_shape: Sequence[Any]  # JAX's kind of block for each dimension.
  is_output: bool
  use: Use
  alias: Use | None  # That of the input or output which has the same array.


def by_dimension(mapping: Any, results: Sequence[ir.Value]) -> Sequence[Any]:
  """What an index map has given for each dimension: an index, or a slice for a `BoundedSlice`."""
  if not any(isinstance(dim, indexing.BoundedSlice) for dim in mapping.block_shape):
    return results
  tree = jax.tree.unflatten(mapping.index_map_out_tree, results)
  return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, indexing.Slice))


def lower(b: Builder, argument: Argument, indices: Sequence[Any], semantics: Semantics) -> refs.Ref:
  """The ref for `argument`, whose index map has given `indices`.

  A slice that is shorter than its `BoundedSlice` is the start of the ref. The rest is undefined.
  """
  dims, starts = [*argument.block_shape], [*indices]
  for d, (dim, index) in enumerate(zip(argument.block_shape, indices)):
    if isinstance(dim, indexing.BoundedSlice):
      dims[d] = indexing.Element(_static_size(b, argument.name, dim, index))
      starts[d] = b.index(index.start)
  ref = _lower(b, dataclasses.replace(argument, block_shape=dims), starts, semantics)
  kept = [dim for dim in argument.block_shape if not isinstance(dim, indexing.Squeezed)]
  shape = (*(dim.block_size for dim in kept), *ref.shape[len(kept) :])
  if shape == ref.shape:
    return ref
  assert isinstance(ref, refs.Strided)
  return clipped.Clipped(
    refs.Strided(b.slice(ref.value, [0] * len(shape), shape)), ref.value, shape
  )


def _static_size(b: Builder, name: str, dim: Any, index: Any) -> int:
  if not isinstance(index.size, int) or index.stride != 1:
    reason = "outside `emit_pipeline`, its slice must have a static size and no stride"
    raise lowering.unsupported(f"the block {dim} of `{name}`", b.loc, reason)
  if index.size > dim.block_size:
    raise ValueError(
      f"The index map at {b.loc} gives {index.size} elements for the {dim} of `{name}`."
    )
  return index.size


def _lower(
  b: Builder, argument: Argument, indices: Sequence[ir.Value], semantics: Semantics
) -> refs.Ref:
  block, use, alias = _block(b, argument, indices, semantics), argument.use, argument.alias
  is_direct = argument.space in _DIRECT_SPACES
  match semantics.target:
    case _ if argument.space is ir.Space.SEMAPHORE:
      is_direct = True
    case Target.TRITON:
      block.contents, block.output = ops.Contents.IN_PLACE, argument.is_output or use.writes
      # An edge block would be staged, and a copy is not told apart if it is only read or written.
      if (is_direct or alias or (use.reads and use.writes)) and bounds.may_overhang(block):
        return clipped.Clipped(_view(b, block), argument.array)
    case Target.HLO_INTERPRETER:
      block.contents = ops.Contents.REFETCHED
      block.output = not (alias and alias.writes) if argument.is_output else use.writes
      is_shared = alias is not None and (use.sees(alias) or alias.sees(use))
      is_direct = is_direct and not is_shared and not bounds.may_overhang(block)
    case target if argument.is_output:
      block.contents = _OUTPUT_CONTENTS.get(target, ops.Contents.FETCHED)
  if is_direct:
    return _view(b, block)
  b.region.ops.append(block)
  return refs.Strided(block.result)


def _view(b: Builder, block: ops.Block) -> refs.Strided:
  return refs.Strided(b.slice(block.source, block.starts, block.result.shape, block.axes))


def _block(
  b: Builder, argument: Argument, indices: Sequence[ir.Value], semantics: Semantics
) -> ops.Block:
  """A block of the array, which is not yet in the kernel."""
  array, name = argument.array, argument.name

  def within(index: ir.Value, size: int, last: int) -> ir.Value:
    """`interpret=True` takes a block as a `lax.dynamic_slice` of an array of whole blocks."""
    if semantics.target is Target.HLO_INTERPRETER:
      index = clipped.from_end(b, index, size)
    return b.clamp(index, 0, max(0, last)) if semantics.clamps else index

  starts: list[Index] = [0] * array.rank
  padding: list[tuple[int, int]] = [(0, 0)] * array.rank
  sizes: list[int | None] = list(array.shape)  # None where squeezed.
  for d, (dim, index, n) in enumerate(zip(argument.block_shape, indices, array.shape)):
    index = refs.as_index(b, index)
    match dim:
      case indexing.Squeezed():
        starts[d], sizes[d] = within(index, n, n - 1), None
      case indexing.Blocked(block_size=size):
        count = -(-n // max(1, size))
        starts[d], sizes[d] = b.mul(within(index, count, count - 1), size), size
      case indexing.Element(block_size=size):
        before, after = padding[d] = dim.padding[0], dim.padding[1]
        padded = -(-(before + n + after) // max(1, size)) * size
        starts[d], sizes[d] = b.sub(within(index, padded, padded - size), before), size
      case _:
        reason = "such a block dimension is for `emit_pipeline`, and not for `pallas_call`"
        raise lowering.unsupported(f"the block {dim} of `{name}`", b.loc, reason)
  shape = tuple(int(n) for n in sizes if n is not None)
  if min(shape, default=0) < 0:
    raise ValueError(
      f"The block of `{name}` at {b.loc} has the shape {shape}. Sizes cannot be negative: "
      "give the array's own size to take a whole dimension."
    )
  block = ops.Block(
    array,
    [b.index(start) for start in starts],
    tuple((d, 1) for d, n in enumerate(sizes) if n is not None),
    argument.is_output,
    tuple(padding),
    fill=semantics.fill.of(array.dtype),
    name=name,
    space=argument.space,
  )
  return Builder(ir.Region(), b.loc).op(block, ir.Ref(shape, array.dtype))
