"""Writes code for the machine. machine.h says what each instruction does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from smalti.pallas.profile import _machine

UNKNOWN = _machine.UNKNOWN
_OPCODES = {name: number for number, name in enumerate(_machine.OPCODES)}
_FOLDS: dict[str, Callable[[int, int], int]] = {
  "Add": operator.add,
  "Sub": operator.sub,
  "Mul": operator.mul,
  "Min": min,
  "Max": max,
}
_NEUTRAL = {"Add": 0, "Mul": 1, "Either": 0}


@dataclasses.dataclass(frozen=True)
class Register:
  number: int


Operand = Register | int


class Assembler:
  def __init__(self) -> None:
    self._code: list[list[int]] = []
    self._registers: list[int] = []  # What each holds at the start.
    self._constants: dict[int, int] = {}

  def finish(self) -> tuple[np.ndarray, np.ndarray]:
    """The code, and the registers that it starts with."""
    self.emit("Exit")
    return np.array(self._code, np.int32), np.array(self._registers, np.int64)

  @property
  def position(self) -> int:
    """Of the next instruction."""
    return len(self._code)

  def register(self, at_start: int = UNKNOWN) -> Register:
    self._registers.append(at_start)
    return Register(len(self._registers) - 1)

  def _number(self, x: Operand) -> int:
    if isinstance(x, Register):
      return x.number
    if x not in self._constants:
      self._constants[x] = len(self._registers)
      self._registers.append((x - UNKNOWN) % 2**64 + UNKNOWN)
    return self._constants[x]

  def emit(self, opcode: str, d: Operand = 0, a: Operand = 0, b: Operand = 0, c: int = 0) -> None:
    """`c` is a task, a site or a label."""
    self._code.append([_OPCODES[opcode], *map(self._number, (d, a, b)), c])

  def value(self, opcode: str, a: Operand = 0, b: Operand = 0, c: int = 0) -> Register:
    result = self.register()
    self.emit(opcode, result, a, b, c)
    return result

  def apply(self, opcode: str, a: Operand, b: Operand) -> Operand:
    """The result may be `a` or `b` itself, so take a `variable` of one that is to change."""
    if isinstance(a, int) and isinstance(b, int) and opcode in _FOLDS:
      return UNKNOWN if UNKNOWN in (a, b) else _FOLDS[opcode](a, b)
    if opcode in _NEUTRAL and _NEUTRAL[opcode] in (a, b):
      return b if a == _NEUTRAL[opcode] else a
    return 0 if opcode == "Mul" and 0 in (a, b) else self.value(opcode, a, b)

  def fold(self, opcode: str, operands: Iterable[Operand]) -> Operand:
    neutral: Operand = _NEUTRAL[opcode]
    return functools.reduce(functools.partial(self.apply, opcode), operands, neutral)

  def select(self, condition: Operand, if_true: Operand, if_false: Operand) -> Register:
    return self.value("Select", condition, if_true, self._number(if_false))

  def address(self, base: Operand, offset: Operand, size: Operand) -> Operand:
    if isinstance(offset, int) and isinstance(size, int):
      return self.apply("Add", base, offset) if 0 <= offset < size else UNKNOWN
    return self.value("Address", base, offset, self._number(size))

  def variable(self, initial: Operand) -> Register:
    return self.value("Move", initial)

  def known_or(self, x: Operand, otherwise: Operand) -> Register:
    """As `Guess`, for what is not worth reporting. Only the unknown differs from itself."""
    result = self.variable(x)
    with self.when(self.value("Ne", x, x)):
      self.emit("Move", result, otherwise)
    return result

  def assign(self, variables: Iterable[Register], values: Iterable[Operand]) -> None:
    """All at once: a value may be one of the variables."""
    pairs = [(to, x) for to, x in zip(variables, values, strict=True) if to != x]
    changed = {to for to, _ in pairs}
    for to, x in [(to, self.variable(x) if x in changed else x) for to, x in pairs]:
      self.emit("Move", to, x)

  # Control. No condition may be unknown.

  @contextlib.contextmanager
  def _over(self, opcode: str, d: Operand = 0, a: Operand = 0) -> Iterator[None]:
    """An instruction whose label is the end of the `with` block."""
    self.emit(opcode, d, a)
    instruction = self._code[-1]
    yield
    instruction[-1] = len(self._code)

  def when(self, condition: Operand) -> contextlib.AbstractContextManager[None]:
    return self._over("JumpUnless", a=condition)

  def branch(
    self, condition: Operand, then: Callable[[], None], otherwise: Callable[[], None]
  ) -> None:
    with contextlib.ExitStack() as end:
      with self.when(condition):
        then()
        end.enter_context(self._over("Jump"))
      otherwise()

  @contextlib.contextmanager
  def repeat(self, test: Callable[[], Operand]) -> Iterator[None]:
    """While what `test` computes holds."""
    top = len(self._code)
    with self.when(test()):
      yield
      self.emit("Jump", c=top)

  @contextlib.contextmanager
  def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Operand]:
    if (start, stop) == (0, 1):
      yield 0
      return
    index = self.variable(start)
    with self.repeat(lambda: self.value("Lt", index, stop)):
      yield index
      self.emit("Add", index, index, step)

  @contextlib.contextmanager
  def nest(self, sizes: Iterable[Operand]) -> Iterator[list[Operand]]:
    with contextlib.ExitStack() as loops:
      yield [loops.enter_context(self.loop(0, size)) for size in sizes]

  @contextlib.contextmanager
  def fork(self, count: Operand) -> Iterator[Register]:
    member = self.register()
    with self._over("Fork", member, count):
      yield member
      self.emit("Exit")
