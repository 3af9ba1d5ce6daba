"""Interprets a plan under `shard_map`: the code that one device runs."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd.device import elements, steps
from smalti.xla_spmd.importer.graph import Node
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.lowering.program import Program
from smalti.xla_spmd.planner import _planner
from smalti.xla_spmd.planner._planner import Fill, Reduction
from smalti.xla_spmd.rules import rule


def as_shard_map(
  program: Program,
  mesh: geometry.AnyMesh,
  ins: Sequence[jax.NamedSharding],
  outs: Sequence[jax.NamedSharding],
  poison: bool = False,
) -> Callable[..., list[jax.Array]]:
  """A function from padded inputs to padded outputs.

  With `poison`, all padding that the plan takes to be arbitrary is filled with NaN or extreme
  integers, so that a missing mask shows in the results.
  """

  def per_device(*args: jax.Array) -> list[jax.Array]:
    return Interpreter(program, poison).call(
      program.inputs, args, program.graph.block, program.outputs
    )

  return jax.shard_map(
    per_device,
    mesh=mesh,
    in_specs=tuple(sharding.spec for sharding in ins),
    out_specs=[sharding.spec for sharding in outs],
    check_vma=False,
  )


class Interpreter:
  """Holds the local array of each of the plan's buffers."""

  def __init__(self, program: Program, poison: bool):
    self._program = program
    self._plan = program.plan
    self._poison = poison
    self._arrays: dict[int, Any] = {}
    self._before: dict[int, list[_planner.Step]] = collections.defaultdict(list)
    self._after: dict[int, list[_planner.Step]] = collections.defaultdict(list)
    for step in program.plan.steps:
      if step.before > step.op:
        self._after[step.op].append(step)
      else:
        self._before[step.before].append(step)

  def call(
    self, entries: Sequence[Node], args: Sequence[Any], block: list[Node], yields: Sequence[Node]
  ) -> list[Any]:
    self.define_all(entries, args)
    for node in block:
      if node.eqn is None:
        self._run(node)
      else:
        with jax_internals.context_of(node.eqn):
          self._run(node)
    return self.operands(yields)

  def operand(self, edge: Node) -> Any:
    return self._read(edge)[0]

  def operands(self, edges: Sequence[Node]) -> list[Any]:
    return [self.operand(edge) for edge in edges]

  def define(self, node: Node, *arrays: Any) -> None:
    buffers = self._plan.buffers(node.index)[len(node.operands) :]
    for number, array in zip(buffers, arrays, strict=True):
      buffer = self._plan.buffer(number)
      found = rule.shape_of(jax.typeof(array))
      assert found == tuple(buffer.shape), f"{node.eqn} gave {found}, not {buffer.shape}"
      self._arrays[number] = self._poisoned(array, number) if self._poison else array

  def define_all(self, edges: Sequence[Node], arrays: Sequence[Any]) -> None:
    for edge, array in zip(edges, arrays, strict=True):
      self.define(edge, array)

  def _run(self, node: Node) -> None:
    if node.run is None:
      self.define(node, *node.rule.lower(self._program.site(node), *self._read(node)))
      self._reduce(self._after.get(node.index, ()))
      return
    if not node.operands:  # A loop's marker: these steps were hoisted out of its body.
      self._read(node)
    node.run(self)

  def _reduce(self, planned: Sequence[_planner.Step]) -> None:
    """Completes an op's partial results. They may be wider than its results until then."""
    for step in planned:
      partial = self._arrays[step.source]
      if step.reduction == Reduction.SUM and elements.is_narrow_float(partial.dtype):
        self._arrays[step.source] = partial.astype(np.float32)
      self._take([step])
    for last in {step.target for step in planned} - {step.source for step in planned}:
      dtype = self._program.graph.avals[self._plan.buffer(last).value].dtype
      if self._arrays[last].dtype != dtype:
        self._arrays[last] = self._arrays[last].astype(dtype)

  def _read(self, node: Node) -> list[Any]:
    self._take(self._before.get(node.index, ()))
    return [
      self._arrays[buffer] if isinstance(atom, int) else atom.val
      for atom, buffer in zip(node.operands, self._plan.buffers(node.index))
    ]

  def _take(self, planned: Sequence[_planner.Step]) -> None:
    graph = self._program.graph
    for step in planned:
      shape = graph.shape(self._plan.buffer(step.source).value)
      source = jnp.asarray(self._arrays[step.source])
      self._arrays[step.target] = steps.run(step, source, self._plan, graph.mesh, shape)

  def _poisoned(self, array: Any, number: int) -> Any:
    buffer = self._plan.buffer(number)
    if not any(buffer.sharding) or elements.is_key(array.dtype) or array.dtype == jax.dtypes.float0:
      return array
    junk = np.array(np.nan)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
      junk = elements.fill_value(Fill.HIGHEST if number % 2 else Fill.LOWEST, array.dtype)
    result = array
    sizes = self._program.graph.shape(buffer.value)
    # Where padding has a promised value, corners included, it is put back afterwards.
    for promised in (False, True):
      for d, (size, chunk, fill) in enumerate(zip(sizes, buffer.shape, buffer.fills)):
        group = self._program.group(buffer.sharding[d])
        if chunk * group.size > size and promised == (fill != Fill.ANY):
          real = elements.positions(array.shape, d) < size - group.index() * chunk
          result = elements.select(real, result, array if promised else junk.astype(array.dtype))
    return result
