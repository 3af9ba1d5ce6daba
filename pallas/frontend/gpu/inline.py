"""The rule for `inline_mgpu`: calls its function, and translates the MLIR that it emits.

Fences are no-ops here; waits and numbered barriers work.
Arithmetic on registers is `simt.py`'s.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir as mlir_ir

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Index
from smalti.pallas.chips import Chip
from smalti.pallas.compat import modules, mosaic_gpu
from smalti.pallas.frontend import avals, refs
from smalti.pallas.frontend.gpu import barriers, layouts, ptx, queues, simt, storage, tma
from smalti.pallas.frontend.gpu.threads import THREADS, Thread, rule
from smalti.pallas.frontend.lowering import Context

# As PTX instructions and as operations of NVVM, whose names are the same but for a prefix.
_NO_OPS = re.compile(
  r"fence|membar|memory\.barrier|nanosleep|prefetch|setmax|griddepcontrol|bar\.warp\.sync"
  r"|wgmma\.(fence|commit|wait)|tcgen05\.(fence|wait)|cp\.async(\.bulk)?\.(commit|wait)"
)
_BARRIER = re.compile(
  r"(?:@(?P<negated>!?)\$(?P<predicate>\d+)\s+)?bar(?:rier)?(?:\.cta)?\.(?P<action>sync|arrive)"
  r"(?:\.aligned)?\s+(?P<number>\$?\w+)(?:\s*,\s*(?P<lanes>\$?\w+))?"
)


class _LaunchContext:
  """Stands for Mosaic GPU's own, which issues copies and reaches other devices."""

  def __getattr__(self, name: str) -> Any:
    raise avals.Unsupported(f"its function uses `{name}` of the launch context")


def _new_module(chip: Chip | None) -> Any:
  """Mosaic GPU's helpers ask the module around them for the architecture."""
  module = mlir_ir.Module.create()
  major = chip.generation if chip else 9
  for part, number in ("major", major), ("minor", 0):
    attribute = mlir_ir.IntegerAttr.get(mlir_ir.IntegerType.get_signless(32), number)
    module.operation.attributes[f"mosaic_gpu.arch_{part}"] = attribute
  return module


@rule("inline_mgpu", ignores="pytree_ret_ty")
def _inline(
  ctx: Context,
  *leaves: Any,
  mgpu_fn: Any,
  flat_arg_types: Sequence[Any],
  flat_ret_ty: Sequence[Any],
  pytree_args: Any,
  pytree_ref_transforms: Any,
) -> list[ir.Value]:
  thread, count = Thread.of(ctx), len(flat_arg_types)
  applied = pytree_ref_transforms.unflatten(leaves[count:])
  with (
    thread.launch.once("MLIR context", modules.context_with_every_dialect),
    mlir_ir.Location.unknown(),
  ):
    module, code = _new_module(ctx.semantics.chip), simt.Code(ctx.b, thread)
    with mlir_ir.InsertionPoint(module.body):
      arguments = [_argument(ctx, code, *each) for each in zip(leaves, flat_arg_types, applied)]
      returned = mgpu_fn(_LaunchContext(), *pytree_args.unflatten(arguments))
    _run(ctx, code, module.body)
    results = jax.tree.leaves(returned, is_leaf=lambda x: isinstance(x, mosaic_gpu.FragmentedArray))
    shapes = [tuple(x.shape) for x in results], [tuple(t.shape) for t in flat_ret_ty]
    if shapes[0] != shapes[1]:
      raise ValueError(f"{ctx.b.loc} returns the shapes {shapes[0]}, but declares {shapes[1]}.")
    return [
      layouts.cast(ctx, code.assemble(x, avals.element_type(t.dtype)), x.layout)
      for x, t in zip(results, flat_ret_ty)
    ]


def _argument(ctx: Context, code: simt.Code, x: Any, declared: Any, applied: Any) -> Any:
  """What stands for `x` in MLIR."""
  dtype = np.dtype(bool) if x.dtype is dtypes.BOOL else x.dtype.numpy
  if isinstance(x, refs.Ref):
    if declared.transforms or isinstance(x, barriers.Barriers):
      raise avals.Unsupported("its function takes a barrier, or SMEM in the hardware's order")
    ref = storage.resolve(ctx, x, applied)
    element = mosaic_gpu.dtype_to_ir_type(ref.dtype.numpy)
    return code.placeholder(mlir_ir.MemRefType.get(ref.shape, element), ref)
  layout = declared.to_mgpu() if x.is_array else mosaic_gpu.WGSplatFragLayout(())
  element, signed = mosaic_gpu.dtype_to_ir_type(dtype), mosaic_gpu.is_signed(dtype)
  registers = code.registers_of(layouts.cast(ctx, x, layout), layout, element)
  return mosaic_gpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def _run(ctx: Context, code: simt.Code, block: Any) -> None:
  for op in (each.operation for each in block.operations):
    operands, name = list(op.operands), op.name.removeprefix("nvvm.")
    if name == "llvm.inline_asm" and all(str(r.type) == "!llvm.void" for r in op.results):
      for instruction in ptx.instructions(op.attributes["asm_string"].value):
        _instruction(ctx, code, instruction, operands)
    elif name in ("gpu.barrier", "barrier0", "barrier", "barrier.arrive"):
      code.flush()
      number, lanes = [*map(code.uniform, operands), None, None][:2]
      _meet(ctx, number or 0, lanes, waits=not name.endswith("arrive"))
    elif name == "scf.if" and not op.results:
      for taken, region in zip((1, 0), op.regions):
        with ctx.b.when(ctx.b.apply("eq", code.uniform(operands[0]), taken)):
          for inner in region.blocks:
            _run(ctx, code, inner)
    elif _NO_OPS.match(name):
      pending = op.attributes["group"].value if "group" in op.attributes else 0
      _track_groups(ctx, code, name + ".read" * ("read" in op.attributes), pending)
    elif name != "scf.yield":
      code.note(op)
  code.flush()


def _track_groups(ctx: Context, code: simt.Code, name: str, pending: int) -> None:
  """Nothing is ever left to wait for, but the sanitizer must know what is no longer in flight."""
  code.flush()
  if name.startswith("wgmma.wait"):
    queues.drain(ctx, "wgmma", pending)
  elif name.startswith("cp.async.bulk.commit"):
    tma.commit_copies_out(ctx)
  elif name.startswith("cp.async.bulk.wait"):
    tma.wait_for_copies_out(ctx, n=pending, wait_read_only=name.endswith(".read"))


def _instruction(ctx: Context, code: simt.Code, text: str, operands: Sequence[Any]) -> None:
  b, (name, *words) = ctx.b, re.sub(r"^@\S+\s+", "", text).split()
  if _NO_OPS.match(name):
    _track_groups(ctx, code, name, int(words[0]) if words and words[0].isdigit() else 0)
    return
  found = _BARRIER.fullmatch(text)
  if found is None:
    raise avals.Unsupported(f"its function has the instruction `{text}`")
  if found["action"] == "sync" and found["lanes"] == str(Thread.of(ctx).lanes):
    return  # It waits for nobody else.

  def value(word: str) -> Index:
    return code.uniform(operands[int(word[1:])]) if word[0] == "$" else int(word, 0)

  code.flush()
  predicate = b.index(value(f"${found['predicate']}") if found["predicate"] else 1)
  number, lanes = value(found["number"]), value(found["lanes"]) if found["lanes"] else None
  with b.when(b.apply("eq" if found["negated"] else "ne", predicate, 0)):
    _meet(ctx, number, lanes, waits=found["action"] == "sync")


def _meet(ctx: Context, number: Index, lanes: Index | None, *, waits: bool) -> None:
  everyone = Thread.of(ctx).launch.warpgroups * THREADS
  barriers.meet(ctx, number, lanes or everyone, "the numbered barrier {}", waits=waits)
