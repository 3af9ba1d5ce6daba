"""Checks that a kernel is well formed: operations as declared and legal, and values in scope."""

from typing import NoReturn

from smalti.mosaic import ir
from smalti.mosaic.ir import errors, ops, printer

_SET_BY_BUILDER = frozenset({"loc", "results"})


def verify(kernel: ir.Kernel) -> None:
  """Raises CompilerBug at the first fault."""
  _verify_region(kernel.body, set(), None, kernel.stage)


def _fail(op: ir.Op, complaint: str) -> NoReturn:
  raise errors.CompilerBug(f"{printer.signature(op)} from {op.loc} {complaint}")


def _verify_op(op: ir.Op, scope: set[ir.Value], owner: ir.Op | None, stage: ir.Stage) -> None:
  if not op.mnemonic:
    raise errors.CompilerBug(f"{type(op).__name__} from {op.loc} is no operation of the IR")
  if undeclared := vars(op).keys() - op.__dataclass_fields__.keys() - _SET_BY_BUILDER:
    _fail(op, f"has the attribute `{min(undeclared)}`, which it does not declare")
  operands = op.operands
  if not scope.issuperset(operands):
    lacks = not all(isinstance(x, ir.Value) for x in operands)
    _fail(op, "lacks an operand" if lacks else "uses a value that is not defined before it")
  if not op.first_stage <= stage <= op.last_stage:
    _fail(op, f"is not legal at the stage {stage.name}")
  if stage >= ir.Stage.NESTS and any(x.is_array for x in op.results):
    _fail(op, f"makes a tile at the stage {stage.name}")
  if not op.may_stand_in(owner):
    _fail(op, f"cannot stand in {printer.signature(owner) if owner else 'the kernel itself'}")
  try:
    well_formed = op.is_well_formed()
  except (IndexError, ValueError):  # Too few results or dimensions.
    well_formed = False
  if not well_formed:
    _fail(op, f"does not fit its form: {op.__doc__}")
  if isinstance(op, ops.Reporting) and op.message.replace("{{", "").count("{") != len(op.values):
    _fail(op, "has not one value for each field of its message")


def _verify_region(
  region: ir.Region, scope: set[ir.Value], owner: ir.Op | None, stage: ir.Stage
) -> None:
  defined = list(region.args)
  scope.update(defined)
  for op in region.ops:
    _verify_op(op, scope, owner, stage)
    for inner in op.regions:
      _verify_region(inner, scope, op, stage)
    if any(v in scope or v.op is not op for v in op.results):
      _fail(op, "has a result that is defined elsewhere too")
    scope.update(op.results)
    defined += op.results
  if owner and not scope.issuperset(region.yields):
    _fail(owner, "yields a value that is out of scope")
  scope.difference_update(defined)
