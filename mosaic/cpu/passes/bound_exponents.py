"""Finds the exponentials of a softmax, which need no guard against overflow.

    exp(sub(%x, broadcast(max(%old, reduce(%x) {kind='max'}))))
becomes
    exp_nonpositive(sub(%x, broadcast(max(%old, reduce(%x) {kind='max'}))))
"""

import itertools

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import dtypes, ops

_FARTHEST = 32  # How many operations are searched for the maximum.


def run(kernel: ir.Kernel) -> None:
  for op in kernel.body.walk():
    if isinstance(op, ops.Elementwise) and op.kind == "exp" and op.result.dtype is dtypes.F32:
      if difference := ops.computing(op.args[0], "sub"):
        x, bound = difference.args
        # Where operations may fuse, `x` could round one way here and another in its maximum.
        is_settled = not kernel.contracts or x.made_by(ops.Load, ops.Dot)
        if is_settled and _is_never_below(bound, x):
          op.kind = "exp_nonpositive"


def _is_never_below(bound: ir.Value, x: ir.Value) -> bool:
  found = [(bound, IndexMap.identity(x.shape))]
  for y, where in itertools.islice(found, _FARTHEST):
    if maximum := ops.computing(y, "max"):
      found += ((arg, where) for arg in maximum.args)
    elif isinstance(y.op, ops.Derived) and (move := IndexMap.of(y.op)):
      found.append((y.op.source, where.then(move)))
    elif (op := y.made_by(ops.Reduce)) and op.kind == "max" and op.source is x:
      kept = [d for d in range(x.rank) if d not in op.dims]
      axes = tuple((kept.index(d), 1) if d in kept else (None, 0) for d in range(x.rank))
      if where == IndexMap.make(x.shape, [Linear()] * len(kept), axes):
        return True
  return False
