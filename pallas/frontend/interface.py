"""The buffers that pass between XLA and a kernel, and how the kernel must be called."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.semantics import Semantics


@dataclasses.dataclass
class Interface:
  """Makes the kernel's `operand` refs on demand. An aliased input and output are one ref."""

  kernel: ir.Kernel
  in_avals: list[avals.Aval]
  out_avals: Sequence[avals.Aval]
  aliases: dict[int, int]  # From input to output.
  semantics: Semantics
  has_side_effect: bool = False
  compiler_params: Any = None
  # Each computes, outside the kernel, one more input after those of the call.
  extra_inputs: dict[Hashable, Callable[[], jax.Array]] = dataclasses.field(default_factory=dict)
  # The inputs of which only a corner is passed, since the rest repeats it, with its shape.
  narrowed: dict[int, ir.Shape] = dataclasses.field(default_factory=dict)
  _operands: dict[tuple[str, int], ir.Value] = dataclasses.field(default_factory=dict)
  # XLA holds a semaphore that passes between kernels as an int32. The kernel works on these cells.
  _cells: dict[tuple[str, int], ir.Value] = dataclasses.field(default_factory=dict)

  def configure(self, compiler_params: Any) -> None:
    self.compiler_params = compiler_params
    declared = getattr(compiler_params, "has_side_effects", False)
    self.has_side_effect = declared is True or getattr(declared, "name", "") == "SIDE_EFFECTING"

  def outer_space(self, root: ir.Value) -> str:
    """The memory space that the caller has put `root` in, or the kernel if it is no operand."""
    for (role, index), ref in self._operands.items():
      if ref is root:
        return avals.memory_space((self.in_avals if role == "input" else self.out_avals)[index])
    return memory.definition(root)["space"]

  def input(self, index: int, name: str, space: str) -> ir.Value:
    return self._operand(("input", index), self.in_avals[index], name, space)

  def output(self, index: int, name: str, space: str) -> ir.Value:
    source = next((i for i, j in self.aliases.items() if j == index), None)
    key = ("output", index) if source is None else ("input", source)
    return self._operand(key, self.out_avals[index], name, space)

  def extra_input(self, name: str, aval: avals.Aval, make: Callable[[], jax.Array]) -> ir.Value:
    """An input that the kernel's author did not pass, such as the device's place in a mesh."""
    if name not in self.extra_inputs:
      self.extra_inputs[name] = make
      self.in_avals.append(aval)
    from_end = len(self.extra_inputs) - list(self.extra_inputs).index(name)
    return self.input(len(self.in_avals) - from_end, name, "smem")

  def _operand(self, key: tuple[str, int], aval: avals.Aval, name: str, space: str) -> ir.Value:
    if key not in self._operands:
      type, b = avals.tile_type(aval), Builder(ir.Region(), self.kernel.loc)
      ref = ir.Ref(type.shape, type.dtype)
      if avals.is_semaphore(aval.dtype):
        self._cells[key] = b.alloc(type.shape, type.dtype, name, "semaphore", outlives_call=True)
        ref, space = ir.Ref(type.shape, dtypes.I32), "smem"
      self._operands[key] = b.value("operand", [], ref, name=name, space=space, role=key[0])
    return self._cells.get(key) or self._operands[key]

  def _pass_semaphores(self) -> None:
    """Loads the cells before any peer can signal them, and stores them once all have."""
    before, after = Builder(ir.Region(), self.kernel.loc), Builder(ir.Region(), self.kernel.loc)
    collective = bool(self._cells) and self.kernel.attrs.get("collective")
    if collective:
      after.op("call", function="smalti_meet", fallible=True)
    for (role, index), cells in self._cells.items():
      stored = self._operands[role, index]
      before.region.ops.append(memory.definition(cells))
      if role == "input":
        before.store(cells, before.convert(before.load(stored), cells.dtype))
      if role == "output" or index in self.aliases:
        after.store(stored, after.convert(after.load(cells), stored.dtype))
    if collective:
      before.op("call", function="smalti_meet", fallible=True)
    self.kernel.body.ops = [*before.region.ops, *self.kernel.body.ops, *after.region.ops]

  def finish(self) -> None:
    """Puts the operands at the head of the kernel, numbered as the runtime will pass them."""
    self._pass_semaphores()
    for (role, index), ref in self._operands.items():
      memory.definition(ref).attrs["index"] = index + len(self.in_avals) * (role == "output")
    self.kernel.body.ops[:0] = map(memory.definition, self._operands.values())

  def written_inputs(self) -> list[int]:
    """The inputs that the kernel writes in place though no output aliases them."""
    written = memory.written_roots(self.kernel.body.walk())
    return [
      index
      for (role, index), ref in self._operands.items()
      if role == "input" and ref in written and index not in self.aliases
    ]
