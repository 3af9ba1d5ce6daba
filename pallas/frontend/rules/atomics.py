"""Atomic updates.

An atomic counts as a write, so grid steps that may update the same place run in order on one
thread, and members of a fork change places only where they wait. Plain accesses are therefore
atomic, and results, old values included, are the same on every run.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import arguments, refs


@contextlib.contextmanager
def marked(b: Builder) -> Iterator[None]:
  """Tells tools that the accesses made inside do not race with others of their kind."""
  with b.inside(ir.Region()) as region:
    yield
  for op in region.walk():
    if isinstance(op, ops.Access) and not memory.is_temporary(op.ref):
      op.atomic = True
  b.region.ops += region.ops


def update(
  b: Builder, target: refs.Ref, kind: str, x: ir.Value, mask: ir.Value | None = None
) -> ir.Value:
  """Combines `x` into `target` by an elementwise op, or by 'xchg'. Returns what was there."""
  combine: Callable[[ir.Value, ir.Value], ir.Value]
  combine = (lambda _, new: new) if kind == "xchg" else functools.partial(b.apply, kind)
  shape = target.shape
  x, mask = b.broadcast(b.convert(x, target.dtype), shape), arguments.mask(b, mask, shape)
  with marked(b):
    if isinstance(target, refs.Strided) and not memory.locate(target.value)[1].repeats:
      old = target.load(b)
      target.store(b, combine(old, x), mask)
      return old
    # Elements may collide, so each must see what those before it left.
    olds, xs, masks = b.alloc(shape, x.dtype), b.spill(x), mask and b.spill(mask)
    with b.loop(math.prod(shape)) as flat:
      at = b.unravel(flat, shape)
      old = target.gather(b, at, ())
      b.store(b.at(olds, *at), old)
      new = combine(old, b.load(b.at(xs, *at)))
      target.scatter(b, at, new, masks and b.load(b.at(masks, *at)))
    return b.load(olds)
