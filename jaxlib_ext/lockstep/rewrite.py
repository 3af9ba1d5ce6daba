"""Keeps the devices of a program together, so that a kernel's error ends it on all of them.

XLA aborts the process if a device fails while another waits in a collective, and does not tell
when a device skips a call. So a kernel only records its error, and the program is rewritten:

    func main(x):                        func main(x):
      while (p(x)):                        y, id = call body(x)    // Never inlined.
        x = all_reduce(kernel(x))          smalti_finish(id)       // Raises the error.
      return x                             return y
                                         func body(x):
                                           while (smalti_loop(p(x)) {scopes=[1]}):
                                             x = all_reduce(kernel(x) {scopes=[1]})
                                           return x, smalti_execution_id()

Each decision passes through the runtime, which thus knows exactly which devices will reach a
kernel. After an error it decides alike for all of them, since poison could send them different
ways, or round a loop for ever. Devices in several processes agree through XLA's collectives.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, sdy, stablehlo

from smalti.jaxlib_ext import call, jit
from smalti.jaxlib_ext.lockstep import callbacks, contents, emit
from smalti.jaxlib_ext.lockstep.emit import Place

# A counted loop takes every device the same way, so it is left alone, and after an error runs to
# its end without its kernels. One that is longer than this is worth a rendezvous to cut short.
_LONGEST_UNGUARDED_LOOP = 1000

_spliced_modules = itertools.count(1)


def run(lowered: mlir.LoweringResult, axis_context: Any, *, may_splice_kernels: bool) -> None:
  """Changes the module in place, if it calls kernels on several devices. Each such module needs it.

  XLA has the shards of a `custom_partitioning` lowered as it compiles, and splices those modules
  in. They rely on this one to raise their errors, if `may_splice_kernels`.
  """
  devices = call.device_count(axis_context)
  kept = [*(lowered.keepalive or ()), *lowered.host_callbacks]
  if devices == 1 or not any(may_splice_kernels or isinstance(x, jit.Kernel) for x in kept):
    return
  module, is_spliced = lowered.module, isinstance(axis_context, mlir.SPMDAxisContext)
  with module.context, ir.Location.unknown():
    rewriter = _Rewriter(module, lowered.host_callbacks, is_spliced and next(_spliced_modules))
    if not rewriter.contents.of_function("main").kernels:
      return
    if jax.__version_info__ < (0, 12) and not jax.config.jax_use_shardy_partitioner:
      raise NotImplementedError(
        "Kernels on several devices need XLA's default partitioner, Shardy. Do not set "
        "`jax_use_shardy_partitioner` to false."
      )
    call.register()
    place = Place(devices, one_process=not call.may_span_processes(kept))
    if not is_spliced:
      place = rewriter.on_mesh(place, rewriter.any_mesh(devices))
    rewriter.block(rewriter.symbols["main"].entry_block, place)
    if not is_spliced:
      rewriter.finish(place)


class _Rewriter:
  def __init__(self, module: ir.Module, host_callbacks: list[Any], number: int) -> None:
    self.module, self.host_callbacks = module, host_callbacks
    self.symbols: Any = ir.SymbolTable(module.operation)
    self.contents = contents.Analysis(self.symbols)
    self.scope_ids = itertools.count((number << 32) + 1)
    self.originals: dict[str, Any] = {}  # Detached copies of the functions that were rewritten.
    self.rewritten: dict[tuple[str, Place], str] = {}

  # Meshes.

  def axes(self, mesh: str) -> tuple[tuple[str, int], ...]:
    axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(self.symbols[mesh].attributes["mesh"]).axes)
    return tuple((axis.name, axis.size) for axis in axes)

  def on_mesh(self, place: Place, mesh: str) -> Place:
    return dataclasses.replace(place, mesh=mesh, axes=self.axes(mesh))

  def any_mesh(self, devices: int) -> str:
    for op in self.module.body:
      if isinstance(op, sdy.MeshOp):
        if math.prod(size for _, size in self.axes(op.sym_name.value)) == devices:
          return op.sym_name.value
    axes = ir.Attribute.parse(f'#sdy.mesh<["devices"={devices}]>')
    mesh = sdy.MeshOp("devices", axes, ip=ir.InsertionPoint.at_block_begin(self.module.body))
    return self.symbols.insert(mesh).value

  # Operations.

  def block(self, block: ir.Block, place: Place) -> None:
    for op in [view.operation for view in block]:
      target = contents.target(op)
      if op.name in contents.CALLEES:
        name = self.function(contents.callee(op), place)
        op.attributes[contents.CALLEES[op.name]] = ir.FlatSymbolRefAttr.get(name)
      elif contents.is_kernel(op):
        _kernel(op, place)
      elif target in contents.CALLBACKS:
        with ir.InsertionPoint(op), op.location:
          callbacks.guard(op, place, self.host_callbacks)
      elif len(op.regions):
        inner = self.enter(op, place)
        for region in op.regions:
          self.block(region.blocks[0], inner)

  def function(self, name: str, place: Place) -> str:
    """The name of a version of the function for a call at `place`."""
    held = self.contents.of_function(name)
    if not (held.kernels or held.callbacks or held.branches):
      return name
    # Two calls may run at once, and then each needs scopes of its own.
    if held.branches or (name, place) not in self.rewritten:
      if name in self.originals:
        version = self.originals[name].operation.clone(ip=ir.InsertionPoint(self.module.body))
        self.symbols.insert(version)
      else:
        version = self.symbols[name]
        self.originals[name] = version.operation.clone(ip=False)
      self.block(version.regions[0].blocks[0], place)
      self.rewritten[name, place] = version.attributes["sym_name"].value
    return self.rewritten[name, place]

  def enter(self, op: ir.Operation, place: Place) -> Place:
    """Guards the decisions that `op` makes, and returns the place of its regions."""
    if isinstance(manual := op.opview, sdy.ManualComputationOp):
      for sharding in _shardings(manual.in_shardings, manual.out_shardings)[:1]:
        place = self.on_mesh(place, ir.FlatSymbolRefAttr(sharding.mesh_or_ref).value)
      axes = {*sdy.ManualAxesAttr(manual.manual_axes)}
      return dataclasses.replace(place, manual=place.manual | axes)
    is_loop = op.name == "stablehlo.while"
    if not is_loop and op.name not in contents.CONDITIONALS:
      return place
    held, bound = self.contents.of(op), contents.loop_bound(op) if is_loop else None
    if bound is not None and (bound <= _LONGEST_UNGUARDED_LOOP or not held.kernels):
      return place
    decider = contents.terminator(op.regions[0].blocks[0]) if is_loop else op
    groups = [*held.groups, *([place.automatic_groups()] if place.automatic else [])]
    if not groups and not is_loop and not held.kernels:
      return place
    inner = dataclasses.replace(place, scopes=(*place.scopes, next(self.scope_ids)))
    with ir.InsertionPoint(decider), op.location:
      choice = decider.operands[0]
      if place.one_process and (groups or held.kernels):
        decider.operands[0] = _decide_together(inner, choice, is_loop)
        return inner
      after = []
      if not place.one_process and not groups and not place.scopes and is_loop:
        # All the devices are here, and poison may have come from one that this loop never meets.
        with ir.InsertionPoint(op):
          arrays = [x for x in op.operands if isinstance(x.type, ir.RankedTensorType)]
          after.append(emit.has_failed(place, arrays, [None]))
      decider.operands[0] = _zero_after_error(place, choice, after, groups)
    return inner

  def finish(self, place: Place) -> None:
    """Moves the program into a function, after which nothing is left to run but `smalti_finish`.

    XLA runs operations in any order that their data allows, and a call is one operation.
    """
    main = self.symbols["main"]
    block = main.entry_block
    end = contents.terminator(block)
    with ir.InsertionPoint(end):
      # Or XLA would reshard the results after the call.
      results = [*map(_as_returned, end.operands, main.result_attrs), emit.execution_id(place)]
      func.return_(results)
    end.erase()
    types = [x.type for x in results]
    with ir.InsertionPoint(self.module.body):
      body = func.FuncOp("body", ir.FunctionType.get(main.type.inputs, types))
    body.attributes["sym_visibility"] = ir.StringAttr.get("private")
    self.symbols.insert(body)
    locations = [argument.location for argument in block.arguments]
    block.append_to(body.body)
    with ir.InsertionPoint(main.add_entry_block(locations)):
      whole = func.CallOp(types, body.sym_name.value, [*main.arguments])
      never = ir.DictAttr.get({"inlineable": ir.StringAttr.get("false")})
      whole.attributes["mhlo.frontend_attributes"] = never
      *outputs, last = whole.results

      def raise_error(after: ir.Value) -> Sequence[ir.Value]:
        after = after if place.one_process else emit.share_errors(place, after)
        return emit.call(place, "smalti_finish", [after], [])

      emit.on_each_device(place, [last], [], raise_error)
      func.return_(outputs)


def _shardings(*attributes: ir.Attribute) -> list[Any]:
  lists = (sdy.TensorShardingPerValueAttr(attribute).shardings for attribute in attributes)
  return [*map(sdy.TensorShardingAttr, itertools.chain(*lists))]


def _as_returned(x: ir.Value, attributes: ir.DictAttr) -> ir.Value:
  if "sdy.sharding" not in attributes or not isinstance(x.type, ir.RankedTensorType):
    return x
  return sdy.ShardingConstraintOp(x, attributes["sdy.sharding"]).result


def _kernel(op: ir.Operation, place: Place) -> None:
  entries: Any = op.attributes["mhlo.backend_config"]
  config = {entry.name: entry.attr for entry in entries}
  op.attributes["mhlo.backend_config"] = ir.DictAttr.get(config | place.attributes())
  if not place.automatic or not ir.BoolAttr(op.attributes["has_side_effect"]).value:
    return

  def copy(*operands: ir.Value) -> Sequence[ir.Value]:
    attributes = {name: op.attributes[name] for name in op.attributes}
    return ir.Operation.create(op.name, op.results.types, operands, attributes).results

  with ir.InsertionPoint(op), op.location:
    results = emit.on_each_device(place, [*op.operands], op.results.types, copy)
  for old, new in zip(op.results, results):
    old.replace_all_uses_with(new)
  op.erase()


def _decide_together(place: Place, choice: ir.Value, is_loop: bool) -> ir.Value:
  def decide(choice: ir.Value) -> Sequence[ir.Value]:
    word = emit.tensor(np.int32)
    target = "smalti_loop" if is_loop else "smalti_conditional"
    (decided,) = emit.call(place, target, [stablehlo.convert(word, choice)], [word])
    return [stablehlo.convert(choice.type, decided)]

  return emit.on_each_device(place, [choice], [choice.type], decide)[0]


def _zero_after_error(
  place: Place, choice: ir.Value, after: Sequence[ir.Value], groups: Sequence[ir.Attribute | None]
) -> ir.Value:
  def decide(choice: ir.Value) -> Sequence[ir.Value]:
    failed = emit.has_failed(place, [choice, *after], groups)
    zero = stablehlo.convert(choice.type, mlir.ir_constant(np.int32(0)))
    return [stablehlo.select(failed, zero, choice)]

  return emit.on_each_device(place, [choice], [choice.type], decide)[0]
