"""The TPU's rules for the shapes of a `pallas_call`'s blocks."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.export import is_symbolic_dim

from smalti.pallas.check import tiles
from smalti.pallas.check.calls import Call
from smalti.pallas.check.walk import Body, Ref
from smalti.pallas.chips import Chip
from smalti.pallas.compat import indexing, pipelines
from smalti.pallas.frontend import avals, locations
from smalti.pallas.report.diagnostics import Diagnostic, Place


@dataclasses.dataclass(frozen=True)
class Block:
  ref: Ref
  mapping: Any
  operand: int  # Among the call's inputs, then outputs.
  is_output: bool
  place: Place  # Of its index map, which stands in its BlockSpec.

  @property
  def written(self) -> tuple[int | None, ...]:
    """Its shape as its author writes it."""
    return tuple(getattr(dim, "block_size", None) for dim in self.mapping.block_shape)

  @property
  def sizes(self) -> tuple[int, ...]:
    """A squeezed dimension has size 1."""
    return tuple(1 if size is None else size for size in self.written)

  @property
  def array(self) -> avals.Aval:
    """A symbolic size is taken to be large."""
    aval = self.mapping.array_aval
    return aval.update(shape=tuple(1 << 20 if is_symbolic_dim(n) else n for n in aval.shape))


def blocks(call: Call, body: Body) -> list[Block]:
  if (grid := call.grid_mapping) is None:
    return []
  first, found = grid.num_dynamic_grid_bounds + grid.num_index_operands, []
  for i, (ref, mapping) in enumerate(
    zip(body.arguments[grid.slice_block_ops], grid.block_mappings)
  ):
    at = locations.of_function(mapping.index_map_jaxpr)
    place = call.site if locations.is_library(at.file) else Place.of(at)
    found.append(Block(ref, mapping, first + i, i >= grid.num_inputs, place))
  return found


def diagnose(call: Call, body: Body, chip: Chip) -> Iterator[Diagnostic]:
  for block in blocks(call, body):
    is_copied = block.ref.tpu_space in ("vmem", "smem")
    if is_copied and tiles.is_plain(block.array.dtype) and block.sizes:
      yield from _vector(block, chip) if len(block.sizes) == 1 else _matrix(block)


def _complaint(block: Block, fault: str, hint: str) -> Diagnostic:
  message = (
    f"`{block.ref.name}` has block shape {block.written} in an array of shape "
    f"{block.mapping.array_aval.shape}: {fault}."
  )
  return Diagnostic("error", "block-shape", message, block.place, hint)


def _matrix(block: Block) -> Iterator[Diagnostic]:
  mended = list(block.written)
  faults, advice = [], ""
  # JAX asks for 8 rows whatever the chip's sublanes.
  for dim, unit, word in (-2, 8, "second to last"), (-1, tiles.LANES, "last"):
    size, whole = block.sizes[dim], block.mapping.array_aval.shape[dim]
    if size != whole and size % unit and not (dim == -2 and _is_retiled(block)):
      faults.append(f"its {word} size, {size}, is neither a multiple of {unit} nor {whole}")
      mended[dim] = min(tiles.round_up(size, unit), block.array.shape[dim])
      if dim == -2 and isinstance(block.mapping.block_shape[dim], indexing.Squeezed):
        shape = (*block.array.shape[:-1], 1, block.array.shape[-1])
        advice = f" To keep one row a step, reshape the array to {shape} and squeeze that axis."
  if faults:
    hint = f"Use the block shape {tuple(mended)}, with a grid and index map to match.{advice}"
    yield _complaint(block, ", and ".join(faults), hint)


def _is_retiled(block: Block) -> bool:
  is_short = block.sizes[-2] in (1, 2, 4) and block.sizes[-2] >= tiles.packing(block.array.dtype)
  return is_short and block.ref.tpu_space == "vmem" and pipelines.takes_short_blocks()


def _vector(block: Block, chip: Chip) -> Iterator[Diagnostic]:
  (size,), (whole,) = block.sizes, block.array.shape
  least, register = tiles.LANES * tiles.packing(block.array.dtype), chip.sublanes * tiles.LANES
  if size != whole and size % register and size != max(least, tiles.next_power_of_two(size)):
    fault = f"a vector's block is a multiple of {register}, a power of two from {least}, or whole"
    mended = min(tiles.round_up(size, register), whole)
    yield _complaint(block, fault, f"Use the block shape ({mended},), with a grid to match.")
