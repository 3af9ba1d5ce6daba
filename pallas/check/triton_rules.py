"""What a Triton kernel asks of its chip: warps, and shared memory for its products' operands."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import Literal

from smalti.pallas.check import gpu_launch, tiles
from smalti.pallas.check.calls import Call
from smalti.pallas.check.walk import Body, Ref, Step
from smalti.pallas.chips import Chip
from smalti.pallas.report.budget import Budget, Buffer
from smalti.pallas.report.diagnostics import Diagnostic, severity

_DEFAULT_STAGES = 3
_LOADS = ("get", "masked_load")


def budgets(call: Call, body: Body, chip: Chip) -> list[Budget]:
  """Of the product that needs the most. Triton's other uses of shared memory are not counted."""
  stages = getattr(call.params["compiler_params"], "num_stages", None) or _DEFAULT_STAGES
  makers = {result: step for step in body.steps for result in step.eqn.outvars}
  products = [step for step in body.steps if step.name == "dot_general"]
  needs = [[*_operands(step, makers, stages)] for step in products]
  fullest = max(needs, key=lambda buffers: (_certain(buffers), _total(buffers)), default=[])
  return [Budget("smem", chip.smem_bytes, f"all that a block has on {chip}", tuple(fullest))]


def _total(buffers: Any) -> int:
  return sum(buffer.bytes for buffer in buffers)


def _certain(buffers: Any) -> int:
  return _total(buffer for buffer in buffers if not buffer.doubt)


def _operands(product: Step, makers: dict[Any, Step], stages: int) -> Iterator[Buffer]:
  for side, operand in zip(("left", "right"), product.eqn.invars):
    source, maker = operand, None if isinstance(operand, Literal) else makers.get(operand)
    while maker and maker.name in ("convert_element_type", "transpose"):
      source = maker.eqn.invars[0]
      maker = None if isinstance(source, Literal) else makers.get(source)
    loaded = maker.operands[0] if maker and maker.name in _LOADS else None
    name = loaded.name if isinstance(loaded, Ref) else f"{side} operand"
    # A conversion may come before the trip through shared memory, or after it.
    shape, dtype = operand.aval.shape, min(operand.aval.dtype, source.aval.dtype, key=tiles.bits)
    size = tiles.byte_count(shape, dtype)

    def buffer(role: str, copies: int, doubt: str) -> Buffer:
      return Buffer(name, role, dtype.name, shape, shape, size, size, copies, product.place, doubt)

    is_in_registers = side == "left" and loaded is None
    yield buffer("operand", 1, "Triton may keep it in registers" * is_in_registers)
    if loaded and product.in_loop and stages > 1:
      yield buffer("later stages", stages - 1, "Triton may not pipeline this load")


def diagnose(call: Call, found: list[Budget]) -> Iterator[Diagnostic]:
  warps = getattr(call.params["compiler_params"], "num_warps", None)
  if warps is not None and (
    warps != tiles.next_power_of_two(warps) or 32 * warps > gpu_launch.MOST_THREADS
  ):
    message = f"A block cannot have {warps} warps."
    hint = f"Use a power of two up to {gpu_launch.MOST_THREADS // 32} for `num_warps`."
    yield Diagnostic("error", "launch-limit", message, call.site, hint)
  (smem,) = found
  if smem.bytes > smem.limit:
    is_certain, message = _certain(smem.buffers) > smem.limit, smem.overflow
    hint = "Multiply smaller blocks, in a loop over the contracted dimension."
    if not is_certain:
      spared = next(buffer for buffer in smem.by_size if buffer.doubt)
      message += f" It may yet fit, for of `{spared.name}`, {spared.doubt}."
      hint = "Multiply smaller blocks, or lower `num_stages`."
    yield Diagnostic(severity(is_certain), "smem-limit", message, smem.by_size[0].place, hint)
