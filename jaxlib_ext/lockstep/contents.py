"""What an operation of a StableHLO module holds, through its regions and the functions it calls."""

import dataclasses

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from smalti.jaxlib_ext import call

CALLBACKS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")
# The attribute that names each kind of call's function.
CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}
CONDITIONALS = ("stablehlo.case", "stablehlo.if")

_COLLECTIVES = tuple(
  f"stablehlo.{name}"
  for name in """all_gather all_reduce all_to_all collective_broadcast collective_permute
  reduce_scatter""".split()
)
_ASYNC_STARTS = ("-start", "ragged_all_to_all")


@dataclasses.dataclass
class Contents:
  kernels: bool = False  # Or a `custom_partitioning`, which may turn out to call some.
  callbacks: bool = False
  # Conditionals, and loops that are not counted: where devices may part.
  branches: bool = False
  # The `replica_groups` of XLA's collectives, each once. None stands for all the devices.
  groups: dict[ir.Attribute | None, None] = dataclasses.field(default_factory=dict)

  def add(self, other: "Contents") -> None:
    self.kernels |= other.kernels
    self.callbacks |= other.callbacks
    self.branches |= other.branches
    self.groups |= other.groups


class Analysis:
  """Remembers each function as it was when first asked about."""

  def __init__(self, symbols: ir.SymbolTable) -> None:
    self._symbols = symbols
    self._functions: dict[str, Contents] = {}

  def of_function(self, name: str) -> Contents:
    if name not in self._functions:
      self._functions[name] = self.of(self._symbols[name].operation)
    return self._functions[name]

  def of(self, root: ir.Operation) -> Contents:
    found, callees = Contents(), []

    def visit(op: ir.Operation) -> ir.WalkResult:
      name = op.name
      if name in CALLEES:
        callees.append(callee(op))
      elif name in CONDITIONALS or (name == "stablehlo.while" and loop_bound(op) is None):
        found.branches = True
      elif name in _COLLECTIVES:
        grouped = "replica_groups" in op.attributes and name != "stablehlo.collective_broadcast"
        found.groups[op.attributes["replica_groups"] if grouped else None] = None
      elif called := target(op):
        found.kernels |= is_kernel(op) or called == "CustomSPMDPartitioning"
        found.callbacks |= called in CALLBACKS
        if called.endswith(_ASYNC_STARTS):
          found.groups[None] = None
      return ir.WalkResult.ADVANCE

    root.walk(visit)
    for name in callees:
      found.add(self.of_function(name))
    return found


def callee(op: ir.Operation) -> str:
  return ir.FlatSymbolRefAttr(op.attributes[CALLEES[op.name]]).value


def target(op: ir.Operation) -> str | None:
  if op.name != "stablehlo.custom_call":
    return None
  return ir.StringAttr(op.attributes["call_target_name"]).value


def is_kernel(op: ir.Operation) -> bool:
  """Whether it calls one of ours, and not one that is lowered for a real chip."""
  if target(op) not in call.TARGETS or "mhlo.backend_config" not in op.attributes:
    return False
  return "smalti" in ir.DictAttr(op.attributes["mhlo.backend_config"])


def loop_bound(loop: ir.Operation) -> int | None:
  """`n`, if the loop counts from a constant by a constant while `i < n`, as a `scan` does."""
  test, body = (region.blocks[0] for region in loop.regions)
  compare = _made_by(terminator(test).operands[0], "stablehlo.compare")
  if compare is None or "LT" not in str(compare.attributes["comparison_direction"]):
    return None
  counter, bound = map(_unconstrained, compare.operands)
  index = next((i for i, argument in enumerate(test.arguments) if argument == counter), None)
  if index is None or _integer(loop.operands[index]) is None:
    return None
  step = _made_by(terminator(body).operands[index], "stablehlo.add")
  if step is None or _unconstrained(step.operands[0]) != body.arguments[index]:
    return None
  return _integer(bound) if _integer(step.operands[1]) else None


def terminator(block: ir.Block) -> ir.Operation:
  return block.operations[len(block.operations) - 1].operation


def _unconstrained(value: ir.Value) -> ir.Value:
  """Looks through the sharding constraints that JAX puts on values under an explicit mesh."""
  while isinstance(value.owner, sdy.ShardingConstraintOp):
    value = value.owner.operands[0]
  return value


def _made_by(value: ir.Value, name: str) -> ir.Operation | None:
  owner = _unconstrained(value).owner
  return (
    owner.operation if not isinstance(owner, ir.Block) and owner.operation.name == name else None
  )


def _integer(value: ir.Value) -> int | None:
  constant = _made_by(value, "stablehlo.constant")
  if constant is None or not isinstance(constant.attributes["value"], ir.DenseIntElementsAttr):
    return None
  return int(ir.DenseIntElementsAttr(constant.attributes["value"])[0])
