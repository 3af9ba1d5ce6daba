"""When the memory behind each ref is first and last used, among the operations of one region."""

import collections
import dataclasses

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops


def holders(ref: ir.Value) -> list[ir.Op]:
  """The operations whose memory `ref` may be: its own, and those of all that it is made from."""
  found = [memory.definition(ref)]
  for op in found:
    found += (memory.definition(x) for x in op.operands if x.is_ref)
  return found


@dataclasses.dataclass(frozen=True)
class Lifetimes:
  """By the operation that holds the memory. A use in a nested region counts as its owner's."""

  first_use: dict[ir.Op, ir.Op]  # Taking a view is none.
  last_use: dict[ir.Op, ir.Op]  # The holder itself, if nothing uses it.
  dying_at: dict[ir.Op, list[ir.Op]]  # The inverse of `last_use`.


def of(region: ir.Region) -> Lifetimes:
  first_use: dict[ir.Op, ir.Op] = {}
  last_use: dict[ir.Op, ir.Op] = {}
  for op in region.ops:
    last_use[op] = op
    for ref in dict.fromkeys(x for x in op.uses() if x.is_ref):
      for holder in holders(ref):
        last_use[holder] = op
        if not isinstance(op, ops.View):
          first_use.setdefault(holder, op)
  dying_at = collections.defaultdict(list)
  for holder, op in last_use.items():
    dying_at[op].append(holder)
  return Lifetimes(first_use, last_use, dying_at)
