"""The rule for `inline_mgpu`: calls its function, and translates the MLIR that it emits.

This file has its control flow, fences, waits and numbered barriers. `simt.py` has the rest.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir as mlir_ir

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Index
from smalti.pallas.chips import Chip
from smalti.pallas.compat import modules, mosaic_gpu
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.gpu import (
  barriers,
  inline_arguments,
  layouts,
  ptx,
  queues,
  simt,
  simt_memory,
  simt_ops,
  tma,
)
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


def _new_module(chip: Chip | None) -> Any:
  """Mosaic GPU's helpers ask the module around them for the architecture."""
  module = mlir_ir.Module.create()
  major, minor = (chip.generation, chip.minor) if chip else (9, 0)
  for part, number in ("major", major), ("minor", minor):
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
      arguments = [
        inline_arguments.of(ctx, code, *each) for each in zip(leaves, flat_arg_types, applied)
      ]
      returned = mgpu_fn(
        inline_arguments.LaunchContext(ctx, code), *pytree_args.unflatten(arguments)
      )
    _run(ctx, code, module.body)
    results = jax.tree.leaves(returned, is_leaf=lambda x: isinstance(x, mosaic_gpu.FragmentedArray))
    if not all(isinstance(x, mosaic_gpu.FragmentedArray) for x in results):
      raise ValueError(f"The function at {ctx.b.loc} may only return `FragmentedArray`s.")
    shapes = [tuple(x.shape) for x in results], [tuple(t.shape) for t in flat_ret_ty]
    if shapes[0] != shapes[1]:
      raise ValueError(f"{ctx.b.loc} returns the shapes {shapes[0]}, but declares {shapes[1]}.")
    return [
      layouts.cast(ctx, code.assemble(x, avals.element_type(t.dtype)), x.layout)
      for x, t in zip(results, flat_ret_ty)
    ]


def _run(ctx: Context, code: simt.Code, block: Any) -> list[Any]:
  """Returns the values that `block` yields."""
  yielded = []
  for op in (each.operation for each in block.operations):
    operands, name = list(op.operands), op.name.removeprefix("nvvm.")
    if len(op.results) == 1 and op.result in code.deferred:
      code.flush()
      code.deferred[op.result]()
    elif name == "llvm.inline_asm" and _is_for_effect(op):
      for instruction in ptx.instructions(op.attributes["asm_string"].value):
        _instruction(ctx, code, instruction, operands)
    elif name in ("gpu.barrier", "barrier0", "barrier", "barrier.arrive"):
      code.flush()
      number, lanes = [*map(code.uniform, operands), None, None][:2]
      _meet(ctx, number or 0, lanes, waits=not name.endswith("arrive"))
    elif name == "scf.if":
      _branch(ctx, code, op)
    elif name == "scf.for":
      _loop(ctx, code, op)
    elif name == "scf.yield":
      yielded = operands
    elif _NO_OPS.match(name):
      pending = op.attributes["group"].value if "group" in op.attributes else 0
      _track_groups(ctx, code, name + ".read" * ("read" in op.attributes), pending)
    else:
      code.note(op)
  code.flush()
  return yielded


def _is_for_effect(assembly: Any) -> bool:
  is_void = all(str(result.type) == "!llvm.void" for result in assembly.results)
  return is_void and not simt_memory.reduction(assembly)


def _spelled_out(code: simt.Code, value: Any) -> ir.Value:
  """With a row for each thread, so that it has one type whichever way the code goes."""
  return code.b.broadcast(code.tile(value), (1, THREADS, simt_ops.width_of(value.type)))


def _branch(ctx: Context, code: simt.Code, op: Any) -> None:
  """Each side runs with the threads that take it, if any does."""
  b, condition = ctx.b, code.tile(op.operands[0])
  shapes = [(1, THREADS, simt_ops.width_of(x.type)) for x in op.results]
  results = [b.const(0, simt_ops.dtype_of(x.type), shape) for x, shape in zip(op.results, shapes)]
  yields = []

  def side(taken: ir.Value, block: Any, before: Sequence[ir.Value]) -> Sequence[ir.Value]:
    def run() -> list[ir.Value]:
      yields.append(_run(ctx, code, block))
      return [b.select(taken, _spelled_out(code, x), old) for x, old in zip(yields[-1], before)]

    with code.only_where(taken) as any_left:
      return b.if_(any_left, run, lambda: before)

  for taken, region in zip((condition, b.apply("not", condition)), op.regions):
    for block in region.blocks:
      results = list(side(taken, block, results))
  for i, (value, tile) in enumerate(zip(op.results, results)):
    code.define(value, tile)
    code.points_as(value, [each[i] for each in yields])


def _loop(ctx: Context, code: simt.Code, op: Any) -> None:
  """It runs as often as any thread needs, with those that are not done."""
  b, (block,) = ctx.b, op.regions[0].blocks
  (counter, *carried), inits = block.arguments, list(op.operands)[3:]
  start, stop, step = (b.index(code.tile(x)) for x in list(op.operands)[:3])
  trips = b.apply("div", b.add(b.sub(stop, start), b.sub(step, 1)), step)

  def body(trip: ir.Value, *before: ir.Value) -> list[ir.Value]:
    code.define(
      counter, b.convert(b.add(start, b.mul(trip, step)), simt_ops.dtype_of(counter.type))
    )
    for value, init, tile in zip(carried, inits, before):
      code.define(value, tile)
      code.points_as(value, [init])
    going = b.apply("lt", trip, trips)
    with code.only_where(going):
      yielded = _run(ctx, code, block)
    for result, *sources in zip(op.results, inits, yielded):
      code.points_as(result, sources)
    return [b.select(going, _spelled_out(code, x), old) for x, old in zip(yielded, before)]

  most = b.reduce("max", b.select(code.mask, trips, 0) if code.mask else trips, range(3))
  finals = b.for_(0, most, [_spelled_out(code, x) for x in inits], body)
  for value, tile in zip(op.results, finals):
    code.define(value, tile)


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
    code.flush()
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
