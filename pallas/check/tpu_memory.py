"""What a TPU kernel keeps in VMEM and SMEM, against the limits in force."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence

import jax
from jax.extend.core import Literal

from smalti.pallas.check import tiles, tpu_blocks
from smalti.pallas.check.calls import Call
from smalti.pallas.check.walk import Body, Ref
from smalti.pallas.chips import Chip
from smalti.pallas.compat import abstract_values
from smalti.pallas.frontend import avals
from smalti.pallas.report.budget import Budget, Buffer
from smalti.pallas.report.diagnostics import Diagnostic, Place, severity
from smalti.pallas.report.words import size_text

_MIB = 1 << 20
_MAY_STAY = "XLA may keep the whole array in VMEM, outside the limit"
_MAY_GO = "nothing is read from it but what was just stored"


def budgets(call: Call, body: Body, chip: Chip) -> list[Budget]:
  limit, source = _vmem_limit(call, chip)
  grid, blocks = call.grid_mapping, tpu_blocks.blocks(call, body)
  fixed = [(b.ref.tpu_space, _block(call, b, chip, room=chip.vmem_bytes - limit)) for b in blocks]
  first = grid.num_index_operands if grid else 0
  fixed += [
    ("smem", _allocation(ref, "prefetched scalars", chip)) for ref in body.arguments[:first]
  ]
  operands = first + len(blocks) if grid else len(call.in_avals) + len(call.out_avals)
  fixed += [(ref.tpu_space, _allocation(ref, "scratch", chip)) for ref in body.arguments[operands:]]

  def budget(space: str, limit: int, source: str) -> Budget:
    own = [buffer for where, buffer in fixed if where == space]
    scopes = [
      [_allocation(r, "scoped", chip) for r in s if r.tpu_space == space] for s in body.scopes
    ]
    fullest = max(scopes, key=lambda scope: sum(buffer.bytes for buffer in scope))
    return Budget(space, limit, source, (*own, *fullest))

  return [budget("vmem", limit, source), budget("smem", chip.smem_bytes, f"all that {chip} has")]


def _vmem_limit(call: Call, chip: Chip) -> tuple[int, str]:
  flags = re.findall(r"xla_tpu_scoped_vmem_limit_kib=(\d+)", os.getenv("LIBTPU_INIT_ARGS", ""))
  if asked := getattr(call.params["compiler_params"], "vmem_limit_bytes", None):
    limit, source = asked, "set by vmem_limit_bytes"
  elif call.vmem_limit is not None:
    limit, source = call.vmem_limit, "set by compiler_options"
  elif flags:
    limit, source = int(flags[-1]) << 10, "set by LIBTPU_INIT_ARGS"
  else:
    limit, source = (16 if chip.generation < 6 else 32) * _MIB, f"the default on {chip}"
  return (limit, source) if limit < chip.vmem_bytes else (chip.vmem_bytes, f"all that {chip} has")


def _buffer(
  ref: Ref, role: str, shape: Sequence[int], copies: int, place: Place, doubt: str, chip: Chip
) -> Buffer:
  aval = jax.core.ShapedArray(tuple(shape), ref.aval.dtype)
  if not tiles.is_plain(aval.dtype):
    aval = abstract_values.physical(aval)
  padded = tiles.padded(aval.shape, aval.dtype, chip)
  data, total = (tiles.byte_count(each, aval.dtype) for each in (aval.shape, padded))
  return Buffer(
    ref.name, role, aval.dtype.name, aval.shape, padded, data, total, copies, place, doubt
  )


def _allocation(ref: Ref, role: str, chip: Chip) -> Buffer:
  shape = ref.aval.shape[ref.slots > 1 :]
  doubt = "" if ref.is_needed or role == "prefetched scalars" else _MAY_GO
  return _buffer(
    ref, "pipeline block" if ref.slots > 1 else role, shape, ref.slots, ref.place, doubt, chip
  )


def _block(call: Call, block: tpu_blocks.Block, chip: Chip, room: int) -> Buffer:
  mode = block.mapping.pipeline_mode
  copies = mode.buffer_count if mode and isinstance(mode.buffer_count, int) else 2
  if not _moves(call, block):
    copies = 1
  doubt, array = "", block.array
  if block.ref.tpu_space == "vmem" and tiles.is_plain(array.dtype):
    is_prefetched = chip.generation >= 7 and not block.is_output
    if is_prefetched or block.operand in call.internal or _is_relaid(array, chip):
      doubt = _MAY_STAY * (_padded_bytes(array.shape, array, chip) <= room)
  role = "output block" if block.is_output else "input block"
  return _buffer(block.ref, role, block.sizes, copies, block.place, doubt, chip)


def _moves(call: Call, block: tpu_blocks.Block) -> bool:
  """Whether the block may differ between steps, and so is fetched while another is in use."""
  jaxpr, grid = block.mapping.index_map_jaxpr, call.grid_mapping.grid
  varying = {index for index, size in zip(jaxpr.invars, grid) if size != 1}

  def varies(atoms: Sequence[object]) -> bool:
    return any(not isinstance(v, Literal) and v in varying for v in atoms)

  for eqn in jaxpr.eqns:
    varying.update(eqn.outvars if varies(eqn.invars) else ())
  return varies(jaxpr.outvars)


def _padded_bytes(shape: Sequence[int], array: avals.Aval, chip: Chip) -> int:
  return tiles.byte_count(tiles.padded(shape, array.dtype, chip), array.dtype)


def _is_relaid(array: avals.Aval, chip: Chip) -> bool:
  """Whether XLA would hold it in another order, to save padding, and copy it for the kernel."""
  shape = array.shape
  orders = (
    [math.prod(n for d, n in enumerate(shape) if d not in minor), *(shape[d] for d in minor)]
    for minor in itertools.permutations(range(len(shape)), 2)
  )
  return any(
    _padded_bytes(order, array, chip) < _padded_bytes(shape, array, chip) for order in orders
  )


def diagnose(call: Call, body: Body, chip: Chip, found: Sequence[Budget]) -> Iterator[Diagnostic]:
  vmem, smem = found
  if vmem.bytes > vmem.limit:
    yield _overflow(vmem, _vmem_hint(vmem, chip), vmem.limit)
  else:
    yield from _spills(body, vmem, chip)
  if smem.bytes >= smem.limit:  # The compiler keeps a few words for itself.
    worst = smem.by_size[0]
    hint = f"Leave `{worst.name}` in HBM (`memory_space=pl.ANY`), and copy in a part at a time."
    if worst.padded_bytes > 2 * worst.data_bytes:
      hint = f"Flatten `{worst.name}` to shape ({math.prod(worst.shape)},), which needs no padding."
    yield _overflow(smem, hint, smem.limit - 1)


def _overflow(budget: Budget, hint: str, most: int) -> Diagnostic:
  message = budget.overflow
  is_certain = sum(buffer.bytes for buffer in budget.buffers if not buffer.doubt) > most
  if not is_certain:
    spared = next(buffer for buffer in budget.by_size if buffer.doubt)
    message += f" It may yet compile without `{spared.name}`: {spared.doubt}."
  code, place = f"{budget.space}-limit", budget.by_size[0].place
  return Diagnostic(severity(is_certain), code, message, place, hint)


def _raised_limit(needed: int, chip: Chip) -> list[str]:
  mib = min(math.ceil(needed * 1.25 / _MIB), chip.vmem_bytes // _MIB)
  advice = f"pass `compiler_params=pltpu.CompilerParams(vmem_limit_bytes={mib} * 2**20)`"
  return [advice] * (needed < chip.vmem_bytes)


def _vmem_hint(vmem: Budget, chip: Chip) -> str:
  worst, options = vmem.by_size[0], []
  if worst.padded_bytes >= 2 * worst.data_bytes > 0:
    is_narrow = worst.shape[-1:] < (tiles.LANES,)
    cure = (
      "a last dimension of 128 or more"
      if is_narrow
      else f"a shape of whole {chip.sublanes} by 128 tiles"
    )
    options.append(f"give `{worst.name}` {cure}, as it is mostly padding")
  factor = tiles.next_power_of_two(math.ceil(vmem.bytes / vmem.limit))
  units = tiles.tile(worst.shape, "float32", chip)
  if dims := [d for d, n in enumerate(worst.shape) if n >= factor * units[d]]:
    smaller = list(worst.shape)
    smaller[dims[0]] = smaller[dims[0]] // factor // units[dims[0]] * units[dims[0]]
    options.append(f"shrink `{worst.name}` to {tuple(smaller)}, and the other buffers with it")
  options += _raised_limit(vmem.bytes, chip)
  doubled = [b for b in vmem.buffers if b.copies > 1]
  if vmem.bytes - sum(b.bytes - b.padded_bytes for b in doubled) <= vmem.limit:
    options.append("give up overlapping copies with `pipeline_mode=pl.Buffered(1)`")
  text = "; or ".join(options or ["use smaller blocks and scratch"])
  return f"{text[0].upper()}{text[1:]}."


def _spills(body: Body, vmem: Budget, chip: Chip) -> Iterator[Diagnostic]:
  """A product is made whole before anything consumes it, unless it goes straight to a ref."""
  stored = {s.eqn.invars[1] for s in body.steps if s.name == "swap" and s.eqn.invars[1].aval.shape}
  products = [s for s in body.steps if s.name == "dot_general" and s.eqn.outvars[0] not in stored]
  for step in sorted(products, key=lambda step: -step.eqn.outvars[0].aval.size)[:1]:
    aval = step.eqn.outvars[0].aval
    size = _padded_bytes(aval.shape, aval, chip)
    if vmem.bytes + size > vmem.limit:
      message = (
        f"This product of shape {aval.shape} takes {size_text(size)} if it spills, and the "
        f"buffers leave {size_text(vmem.limit - vmem.bytes)} of VMEM."
      )
      options = ["Compute it in slices, or use smaller blocks"]
      hint = "; or ".join(options + _raised_limit(vmem.bytes + size, chip)) + "."
      yield Diagnostic("warning", "spills", message, step.place, hint)
