"""The buffers that pass between XLA and a kernel, and how the kernel must be called."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax

from smalti.mosaic import ir
from smalti.mosaic.analysis import initialization, loggable, memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals, semaphores
from smalti.pallas.frontend.semantics import Semantics, Target

_Key = tuple[Literal["input", "output"], int]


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
  uses_host: bool = False  # Whether it prints or has callbacks.
  # What `ops.CallHost` calls: from the bytes of its arguments to those of its results.
  callbacks: list[Callable[[bytes], bytes]] = dataclasses.field(default_factory=list)
  # Each computes, outside the kernel, one more input after those of the call.
  extra_inputs: dict[Hashable, Callable[[], jax.Array]] = dataclasses.field(default_factory=dict)
  # The inputs of which only a corner is passed, since the rest repeats it, with its shape.
  narrowed: dict[int, ir.Shape] = dataclasses.field(default_factory=dict)
  # The outputs that start full of the semantics' fill.
  prefilled: list[int] = dataclasses.field(default_factory=list)
  _operands: dict[_Key, ir.Value] = dataclasses.field(default_factory=dict)
  # XLA holds a semaphore that passes between kernels as an int32. The kernel works on these cells.
  _cells: dict[_Key, ir.Value] = dataclasses.field(default_factory=dict)

  def configure(self, compiler_params: Any) -> None:
    self.compiler_params = compiler_params
    declared = getattr(compiler_params, "has_side_effects", False)
    # A dataflow side effect too, which XLA must not merge. Only JAX can drop one that is unused:
    # on a CPU, XLA ignores `xla_allow_dce_side_effecting_op`.
    self.has_side_effect = declared is True or getattr(declared, "name", "PURE") != "PURE"

  def outer_space(self, root: ir.Value) -> ir.Space:
    """The memory space that the caller has put `root` in, or the kernel if it is no operand."""
    for (role, index), ref in self._operands.items():
      if ref is root:
        return avals.memory_space((self.in_avals if role == "input" else self.out_avals)[index])
    return memory.buffer(root).space

  def input(self, index: int, name: str, space: ir.Space) -> ir.Value:
    return self._operand(("input", index), self.in_avals[index], name, space)

  def output(self, index: int, name: str, space: ir.Space) -> ir.Value:
    source = next((i for i, j in self.aliases.items() if j == index), None)
    key: _Key = ("output", index) if source is None else ("input", source)
    return self._operand(key, self.out_avals[index], name, space)

  def extra_input(self, name: str, aval: avals.Aval, make: Callable[[], jax.Array]) -> ir.Value:
    """An input that the kernel's author did not pass, such as the device's place in a mesh."""
    if name not in self.extra_inputs:
      self.extra_inputs[name] = make
      self.in_avals.append(aval)
    from_end = len(self.extra_inputs) - list(self.extra_inputs).index(name)
    return self.input(len(self.in_avals) - from_end, name, ir.Space.SMEM)

  def _operand(self, key: _Key, aval: avals.Aval, name: str, space: ir.Space) -> ir.Value:
    if key not in self._operands:
      type, b = avals.tile_type(aval), Builder(ir.Region(), self.kernel.loc)
      ref = ir.Ref(type.shape, type.dtype)
      if avals.is_semaphore(aval.dtype):
        self._cells[key] = semaphores.lasting(b, type.shape, name)
        ref, space = ir.Ref(type.shape, dtypes.I32), ir.Space.SMEM
      self._operands[key] = b.value(ops.Operand(key[1], key[0], name=name, space=space), ref)
    return self._cells.get(key) or self._operands[key]

  def _pass_semaphores(self) -> None:
    """Loads the cells before any peer can signal them, and stores them once all have."""
    before, after = Builder(ir.Region(), self.kernel.loc), Builder(ir.Region(), self.kernel.loc)
    collective = bool(self._cells) and self.kernel.collective
    if collective:
      after.op(ops.DeviceBarrier())
    for (role, index), cells in self._cells.items():
      stored = self._operands[role, index]
      before.region.ops.append(memory.definition(cells))
      if role == "input":
        before.store(cells, before.convert(before.load(stored), cells.dtype))
      if role == "output" or index in self.aliases:
        after.store(stored, after.convert(after.load(cells), stored.dtype))
    if collective:
      before.op(ops.DeviceBarrier())
    self.kernel.body.ops = [*before.region.ops, *self.kernel.body.ops, *after.region.ops]

  def finish(self) -> None:
    """Puts the operands at the head of the kernel, numbered as the runtime will pass them."""
    self._pass_semaphores()
    self.kernel.body.ops[:0] = map(memory.definition, self._operands.values())
    self._set_fills()
    self.kernel.contracts = self.semantics.target is not Target.MOSAIC_TPU
    for op in map(memory.definition, self._operands.values()):
      if isinstance(op, ops.Operand) and op.role == "output":
        op.index += len(self.in_avals)

  def _set_fills(self) -> None:
    """Says what new memory holds. The runtime fills the outputs that may be left unwritten."""
    self.kernel.fill = self.semantics.fill
    is_interpreted = not self.semantics.on_chip and self.semantics.target is not Target.CPU
    if getattr(jax.config, "jax_pallas_poison_buffers", False) and not is_interpreted:
      for op in self.kernel.body.walk():
        if isinstance(op, ops.Alloc):
          op.fill = ir.Fill.SIGN_BIT
    logged = loggable.arrays(self.kernel)
    for output in initialization.unwritten_outputs(self.kernel):
      output.filled_last = output.result in logged
      if not output.filled_last:
        self.prefilled.append(output.index)

  def written_inputs(self) -> list[int]:
    """The inputs that the kernel writes in place though no output aliases them."""
    walk = list(self.kernel.body.walk())
    written = memory.written_roots(walk)
    written |= {op.source for op in walk if isinstance(op, ops.Block) and op.output}
    return [
      index
      for (role, index), ref in self._operands.items()
      if role == "input" and ref in written and index not in self.aliases
    ]
