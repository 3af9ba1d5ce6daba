"""Checks that a kernel is well formed: known operations, fitting types, values in scope."""

from typing import NoReturn

from smalti.mosaic import ir
from smalti.mosaic.ir import errors, ops

_ONLY_IN_NEST = frozenset({"position", "read", "write", "accumulate"})


def _fail(op: ir.Op, complaint: str) -> NoReturn:
  operands, results = (", ".join(str(v.type) for v in vs) for vs in (op.operands, op.results))
  raise errors.CompilerBug(
    f"{op.name}({operands}) -> ({results}) {op.attrs} from {op.loc} {complaint}"
  )


def _verify_op(op: ir.Op, scope: set[ir.Value], nest: ir.Op | None) -> None:
  spec = ops.SPECS.get(op.name)
  if spec is None:
    _fail(op, "is no operation of the IR")
  if not scope.issuperset(op.operands):
    _fail(op, "uses a value that is not defined before it")
  try:
    well_formed = spec.well_formed(op)
  except (IndexError, KeyError, ValueError):  # Too few operands, results or attributes.
    well_formed = False
  if not well_formed:
    _fail(op, f"does not fit its form: {spec.meaning}")
  if op.name in _ONLY_IN_NEST:
    if nest is None:
      _fail(op, "stands outside a nest")
    if op.operands and op.operands[0].shape != nest["shape"]:
      _fail(op, f"accesses a ref that lacks its nest's shape {nest['shape']}")


def _verify_region(region: ir.Region, scope: set[ir.Value], owner: ir.Op | None) -> None:
  defined = list(region.args)
  scope.update(defined)
  for op in region.ops:
    _verify_op(op, scope, owner if owner and owner.name == "nest" else None)
    for inner in op.regions:
      _verify_region(inner, scope, op)
    if any(v in scope or v.op is not op for v in op.results):
      _fail(op, "has a result that is defined elsewhere too")
    scope.update(op.results)
    defined += op.results
  if owner and not scope.issuperset(region.yields):
    _fail(owner, "yields a value that is out of scope")
  scope.difference_update(defined)


def verify(kernel: ir.Kernel) -> None:
  """Raises CompilerBug at the first fault."""
  _verify_region(kernel.body, set(), None)
