"""Writes LLVM IR as text, with structured control flow.

`llvmlite.ir` has no vector intrinsics or splat constants, and building its object graph costs as
much as compiling the result. Mutable state is a `Variable`, which LLVM promotes to registers.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smalti.mosaic.ir import dtypes


class Type(NamedTuple):
  """A scalar type such as `i32`, `float` or `ptr`, or a vector of `lanes` of them."""

  scalar: str
  lanes: int = 0

  def __str__(self) -> str:
    return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

  def of(self, scalar: str) -> "Type":
    """The type with as many lanes of another scalar."""
    return Type(scalar, self.lanes)

  @property
  def suffix(self) -> str:
    """How the name of an overloaded intrinsic spells this type."""
    names = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}
    return (f"v{self.lanes}" if self.lanes else "") + names.get(self.scalar, self.scalar)


VOID, I1, I8, I32, I64, PTR = map(Type, ("void", "i1", "i8", "i32", "i64", "ptr"))


class Val(NamedTuple):
  """A register or constant. Formats as LLVM writes an operand, type first."""

  type: Type
  name: str

  def __str__(self) -> str:
    return f"{self.type} {self.name}"


def register_type(dtype: dtypes.DType, lanes: int = 0) -> Type:
  """How registers hold `dtype`: f32 and f64 as floats, and every narrower float as its bits."""
  special = {dtypes.BOOL: "i1", dtypes.F32: "float", dtypes.F64: "double"}
  return Type(special.get(dtype) or f"i{8 * dtype.itemsize}", lanes)


def _literal(scalar: str, value: float) -> str:
  if scalar == "float":
    value = struct.unpack("f", struct.pack("f", value))[0]
  if scalar in ("float", "double"):
    return "0x" + struct.pack(">d", value).hex()
  half = 1 << int(scalar[1:]) - 1
  return str((int(value) + half) % (2 * half) - half)


def const(type: Type, value: float) -> Val:
  """A constant, the same in every lane. Integers wrap to the type."""
  literal = _literal(type.scalar, value)
  return Val(type, f"splat ({type.scalar} {literal})" if type.lanes else literal)


def const_vector(scalar: str, values: Sequence[float]) -> Val:
  elements = ", ".join(f"{scalar} {_literal(scalar, v)}" for v in values)
  return Val(Type(scalar, len(values)), f"<{elements}>")


def i64(value: "int | Val") -> Val:
  return value if isinstance(value, Val) else Val(I64, str(value))


class Module:
  """Functions, with the declarations and constants that they use."""

  def __init__(self, contracts: bool = True) -> None:
    self.contracts = contracts  # Whether a kernel's own multiplies and adds may fuse.
    self.functions: list[Function] = []
    self._defined: set[str] = set()
    self._declarations: dict[str, str] = {}
    self._data: dict[bytes, str] = {}
    self._interned: dict[str, Function] = {}

  def function(
    self, name: str, result: Type, parameters: Sequence[Type], *, exported: bool = False
  ) -> "Function":
    """Starts a function. One that is not exported gets a unique name and is never inlined."""
    if not exported:
      name = f"{name}.{len(self.functions)}"
    self._defined.add(name)
    self.functions.append(Function(self, name, result, parameters, exported))
    return self.functions[-1]

  def intern(self, function: "Function") -> str:
    """Drops a finished function if an earlier one has the same code. Returns the name to call."""
    first = self._interned.setdefault(str(function).replace(f"@{function.name}(", "(", 1), function)
    if first is not function:
      function.dropped = True
    return first.name

  def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
    if name not in self._declarations and name not in self._defined:
      self._declarations[name] = f"declare {result} @{name}({', '.join(map(str, parameters))})"

  def data(self, content: bytes) -> Val:
    """The address of read-only bytes."""
    return Val(PTR, self._data.setdefault(content, f"@data.{len(self._data)}"))

  def __str__(self) -> str:
    lines = []
    for content, name in self._data.items():
      text = "\\" + content.hex("\\") if content else ""
      lines.append(f'{name} = private constant [{len(content)} x i8] c"{text}", align 16')
    definitions = (str(f) for f in self.functions if not f.dropped)
    return "\n".join([*lines, *self._declarations.values(), *definitions, ""])


class Variable(NamedTuple):
  function: "Function"
  type: Type
  address: Val

  def get(self) -> Val:
    return self.function.emit(self.type, f"load {self.type}, {self.address}")

  def set(self, value: Val) -> None:
    self.function.do(f"store {value}, {self.address}")


class Function:
  """A function under construction; instructions go to its end."""

  def __init__(
    self, module: Module, name: str, result: Type, parameters: Sequence[Type], exported: bool
  ) -> None:
    self.module, self.name, self.result, self.exported = module, name, result, exported
    self.parameters = [Val(t, f"%p{i}") for i, t in enumerate(parameters)]
    self.dropped = False
    self._entry: list[str] = []
    self._array_lengths: dict[str, int] = {}
    self._lines: list[str] = []
    self._ids = itertools.count()

  def __str__(self) -> str:
    linkage, attributes = ("", "") if self.exported else ("internal ", " noinline")
    attributes += ' "denormal-fp-math-f32"="preserve-sign"'  # As the runtime sets the processor.
    parameters = ", ".join(map(str, self.parameters))
    head = f"define {linkage}{self.result} @{self.name}({parameters}) nounwind{attributes} {{"
    arrays = (f"  %{name} = alloca i64, i32 {n}" for name, n in self._array_lengths.items())
    return "\n".join([head, *arrays, *self._entry, *self._lines, "}"])

  def do(self, instruction: str) -> None:
    """Appends an instruction that has no result."""
    self._lines.append(f"  {instruction}")

  def emit(self, type: Type, instruction: str) -> Val:
    name = f"%v{next(self._ids)}"
    self._lines.append(f"  {name} = {instruction}")
    return Val(type, name)

  def binary(self, opcode: str, a: Val, b: Val | float) -> Val:
    """`opcode` may carry flags, as in `fmul contract`; a number is a constant of `a`'s type."""
    b = b if isinstance(b, Val) else const(a.type, b)
    return self.emit(a.type, f"{opcode} {a}, {b.name}")

  def compare(self, predicate: str, a: Val, b: Val | float) -> Val:
    b = b if isinstance(b, Val) else const(a.type, b)
    opcode = "fcmp" if a.type.scalar in ("float", "double") else "icmp"
    return self.emit(a.type.of("i1"), f"{opcode} {predicate} {a}, {b.name}")

  def select(self, condition: Val, a: Val, b: Val) -> Val:
    return self.emit(a.type, f"select {condition}, {a}, {b}")

  def cast(self, opcode: str, value: Val, to: Type) -> Val:
    return value if value.type == to else self.emit(to, f"{opcode} {value} to {to}")

  def call(self, name: str, result: Type, *arguments: Val) -> Val:
    self.module.declare(name, result, [a.type for a in arguments])
    instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
    if result == VOID:
      self.do(instruction)
      return Val(VOID, "")
    return self.emit(result, instruction)

  def intrinsic(self, name: str, *arguments: Val) -> Val:
    """Calls `llvm.<name>`, overloaded on the first argument's type, which is also the result's."""
    type = arguments[0].type
    return self.call(f"llvm.{name}.{type.suffix}", type, *arguments)

  def shuffle(self, a: Val, b: Val | None, lanes: Sequence[int]) -> Val:
    """Picks `lanes` from `a` followed by `b`."""
    b = b or Val(a.type, "zeroinitializer")
    picks = const_vector("i32", lanes)
    return self.emit(Type(a.type.scalar, len(lanes)), f"shufflevector {a}, {b}, {picks}")

  def splat(self, value: Val, lanes: int) -> Val:
    if value.type.lanes == lanes:
      return value
    type = Type(value.type.scalar, lanes)
    first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
    return self.emit(
      type, f"shufflevector {first}, {type} poison, {type.of('i32')} zeroinitializer"
    )

  def extract(self, vector: Val, lane: int | Val) -> Val:
    return self.emit(Type(vector.type.scalar), f"extractelement {vector}, {i64(lane)}")

  def insert(self, vector: Val, value: Val, lane: int | Val) -> Val:
    return self.emit(vector.type, f"insertelement {vector}, {value}, {i64(lane)}")

  def sum(self, a: int | Val, b: int | Val) -> int | Val:
    """Adds 64-bit integers, now if both are known. So does `product` multiply."""
    if isinstance(a, int) and isinstance(b, int):
      return a + b
    return b if a == 0 else a if b == 0 else self.binary("add", i64(a), i64(b))

  def product(self, a: int | Val, b: int | Val) -> int | Val:
    if isinstance(a, int) and isinstance(b, int):
      return a * b
    if 0 in (a, b):
      return 0
    return b if a == 1 else a if b == 1 else self.binary("mul", i64(a), i64(b))

  def offset(self, address: Val, count: int | Val, itemsize: int = 1) -> Val:
    """`address` moved by `count` items; a vector of counts gives a vector of addresses."""
    if count == 0:
      return address
    count = i64(count)
    type = Type("ptr", count.type.lanes or address.type.lanes)
    return self.emit(type, f"getelementptr [{itemsize} x i8], {address}, {count}")

  def load(self, type: Type, address: Val) -> Val:
    return self.emit(type, f"load {type}, {address}, align 1")

  def store(self, value: Val, address: Val) -> None:
    self.do(f"store {value}, {address}, align 1")

  def stack(self, type: Type, count: int = 1) -> Val:
    """The address of `count` items on the stack."""
    name = f"%s{next(self._ids)}"
    self._entry.append(f"  {name} = alloca {type}, i32 {count}")
    return Val(PTR, name)

  def reserve(self) -> Val:
    """The address of an array of eight-byte slots on the stack, whose length is set later."""
    return Val(PTR, f"%slots{next(self._ids)}")

  def set_length(self, slots: Val, length: int) -> None:
    self._array_lengths[slots.name.removeprefix("%")] = max(1, length)

  def array(self, name: str, values: Sequence[Val]) -> Val:
    """The address of a copy of `values`, each in eight bytes, valid until `name` is used again.

    Arrays of one name share their memory, so that a long function does not overflow the stack.
    """
    self._array_lengths[name] = max(self._array_lengths.get(name, 1), len(values))
    address = Val(PTR, f"%{name}")
    for i, value in enumerate(values):
      self.store(value, self.offset(address, i, 8))
    return address

  def variable(self, initial: Val | Type) -> Variable:
    type = initial.type if isinstance(initial, Val) else initial
    variable = Variable(self, type, self.stack(type))
    if isinstance(initial, Val):
      variable.set(initial)
    return variable

  def label(self) -> str:
    return f"b{next(self._ids)}"

  def start(self, label: str) -> None:
    """Begins a basic block; the one before must have ended in a branch."""
    self._lines.append(f"{label}:")

  def jump(self, label: str, *, then_start: str) -> None:
    self.do(f"br label %{label}")
    self.start(then_start)

  def ret(self, value: Val | None = None) -> None:
    self.do(f"ret {value or 'void'}")

  def branch(self, condition: Val, taken: str, other: str, *, rare: bool = False) -> None:
    """Branches, and goes on in the block `taken`."""
    weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
    self.do(f"br {condition}, label %{taken}, label %{other}{weights}")
    self.start(taken)

  @contextlib.contextmanager
  def when(self, condition: Val, *, rare: bool = False) -> Iterator[None]:
    end = self.label()
    self.branch(condition, self.label(), end, rare=rare)
    yield
    self.jump(end, then_start=end)

  def return_if(self, condition: Val, value: Val) -> None:
    end = self.label()
    self.branch(condition, self.label(), end, rare=True)
    self.ret(value)
    self.start(end)

  @contextlib.contextmanager
  def loop(self, start: int | Val, stop: int | Val, step: int = 1) -> Iterator[Val]:
    """`for i in range(start, stop, step)`, with a positive step and a 64-bit index."""
    if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
      yield i64(start)
      return
    counter, body, end = self.variable(i64(start)), self.label(), self.label()
    self.branch(self.compare("slt", i64(start), i64(stop)), body, end)
    index = counter.get()
    yield index
    following = self.binary("add nsw", index, step)
    counter.set(following)
    self.do(f"br {self.compare('slt', following, i64(stop))}, label %{body}, label %{end}")
    self.start(end)
