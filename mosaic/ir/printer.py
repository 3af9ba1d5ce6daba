"""Prints the tile IR. The text determines the kernel, so it also serves as the cache's key."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from smalti.mosaic import ir


def _attribute(value: Any) -> str:
  if isinstance(value, bytes):
    return f"<{len(value)} bytes {hashlib.sha256(value).hexdigest()[:32]}>"
  if isinstance(value, np.generic):
    return repr(value.item()) if value == value else f"nan<{value.tobytes()[::-1].hex()}>"
  return repr(value) if isinstance(value, str) else str(value)


def _given_bounds(value: ir.Value) -> str:
  """Passes rely on bounds. Those of what is read from memory follow from nothing else printed."""
  if value.bounds and value.made_by("load", "gather", "call"):
    return f" in {list(value.bounds)}"
  return ""


class _Printer:
  def __init__(self, locations: bool) -> None:
    self.names: dict[ir.Value, str] = {}
    self.numbers = itertools.count()
    self.locations = locations

  def define(self, values: Sequence[ir.Value]) -> str:
    for value in values:
      self.names[value] = f"%{next(self.numbers)}"
    return ", ".join(f"{self.names[v]}: {v.type}{_given_bounds(v)}" for v in values)

  def use(self, values: Sequence[ir.Value]) -> str:
    return ", ".join(self.names.get(v, "<undefined>") for v in values)

  def lines(self, region: ir.Region, indent: str) -> Iterator[str]:
    for op in region.ops:
      if op.name == "constant":  # Shown where it is used.
        self.names[op.result] = f"{_attribute(op['value'])}:{op.result.dtype}"
        continue
      attrs = ", ".join(f"{key}={_attribute(value)}" for key, value in op.attrs.items())
      parts = (
        f"{self.define(op.results)} =" if op.results else "",
        f"{op.name}({self.use(op.operands)})",
        f"{{{attrs}}}" if attrs else "",
        f" # {op.loc}" if self.locations else "",
      )
      yield indent + " ".join(filter(None, parts))
      for inner in op.regions:
        yield f"{indent}^({self.define(inner.args)}):"
        yield from self.lines(inner, indent + "  ")
    if region.yields:
      yield f"{indent}yield {self.use(region.yields)}"


def to_text(kernel: ir.Kernel, *, locations: bool = False) -> str:
  attrs = "".join(f" {key}={_attribute(value)}" for key, value in kernel.attrs.items())
  head = f"kernel {kernel.name}{attrs}:" + (f"  # {kernel.loc}" if locations else "")
  return "\n".join([head, *_Printer(locations).lines(kernel.body, "  "), ""])
