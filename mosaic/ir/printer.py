"""Prints the tile IR. The text determines the kernel, so it also serves as the cache's key."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.ir import ops


def _attribute(value: Any) -> str:
  if isinstance(value, bytes):
    return f"<{len(value)} bytes {hashlib.sha256(value).hexdigest()[:32]}>"
  if isinstance(value, np.generic):
    return repr(value.item()) if value == value else f"nan<{value.tobytes()[::-1].hex()}>"
  return repr(value) if type(value) is str else str(value)


def _given_bounds(value: ir.Value) -> str:
  """Passes rely on bounds. Those of what is read from memory follow from nothing else printed."""
  if value.bounds and value.made_by(ops.Reading, ops.RuntimeOp):
    return f" in {list(value.bounds)}"
  return ""


def _call(op: ir.Op, name_of: Callable[[ir.Value], str]) -> str:
  """Operands that may be left out go by their names. So do attributes, unless they are left out."""
  if isinstance(op, ops.Elementwise):
    return f"{op.kind}({', '.join(map(name_of, op.args))})"
  operands = []
  for field in op.operand_fields:
    held = getattr(op, field.name)
    names = (
      ", ".join(map(name_of, held)) if isinstance(held, (list, tuple)) else held and name_of(held)
    )
    if names:
      operands.append(names if field.default is dataclasses.MISSING else f"{field.name}=[{names}]")
  given = [(f.name, x) for f, x in zip(op.attribute_fields, op.attributes) if x is not f.default]
  attributes = ", ".join(f"{name}={_attribute(value)}" for name, value in given)
  return f"{op.mnemonic}({', '.join(operands)})" + (f" {{{attributes}}}" if given else "")


def signature(op: ir.Op) -> str:
  """`op` with the types of its operands and results, for a message."""
  return f"{_call(op, lambda x: str(x.type))} -> ({', '.join(str(x.type) for x in op.results)})"


class _Printer:
  def __init__(self, locations: bool) -> None:
    self.names: dict[ir.Value, str] = {}
    self.numbers = itertools.count()
    self.locations = locations

  def define(self, values: Sequence[ir.Value]) -> str:
    for value in values:
      self.names[value] = f"%{next(self.numbers)}"
    return ", ".join(f"{self.names[v]}: {v.type}{_given_bounds(v)}" for v in values)

  def use(self, value: ir.Value) -> str:
    return self.names.get(value, "<undefined>")

  def lines(self, region: ir.Region, indent: str) -> Iterator[str]:
    for op in region.ops:
      if isinstance(op, ops.Constant):  # Shown where it is used.
        self.names[op.result] = f"{_attribute(op.value)}:{op.result.dtype}"
        continue
      parts = (
        f"{self.define(op.results)} =" if op.results else "",
        _call(op, self.use),
        f" # {op.loc}" if self.locations else "",
      )
      yield indent + " ".join(filter(None, parts))
      for inner in op.regions:
        yield f"{indent}^({self.define(inner.args)}):"
        yield from self.lines(inner, indent + "  ")
    if region.yields:
      yield f"{indent}yield {', '.join(map(self.use, region.yields))}"


def to_text(kernel: ir.Kernel, *, locations: bool = False) -> str:
  fields = (f for f in dataclasses.fields(kernel) if f.default is not dataclasses.MISSING)
  given = [(f.name, x) for f in fields if (x := getattr(kernel, f.name)) != f.default]
  attrs = "".join(f" {name}={x.name if isinstance(x, ir.Stage) else x}" for name, x in given)
  head = f"kernel {kernel.name}{attrs}:" + (f"  # {kernel.loc}" if locations else "")
  return "\n".join([head, *_Printer(locations).lines(kernel.body, "  "), ""])
