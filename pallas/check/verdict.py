"""Puts one kernel through every check for a chip, which must be the virtual chip meanwhile."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from smalti.pallas import chips
from smalti.pallas.check import (
  calls,
  explanation,
  gpu_launch,
  gpu_rules,
  jax_lowering,
  libtpu,
  sparsecore,
  tpu_alignment,
  tpu_blocks,
  tpu_bounds,
  tpu_grid,
  tpu_memory,
  tpu_values,
  triton_rules,
)
from smalti.pallas.check.walk import Body
from smalti.pallas.compat import backends
from smalti.pallas.frontend import nesting
from smalti.pallas.integration import observers
from smalti.pallas.report.budget import Budget
from smalti.pallas.report.check_report import Kernel
from smalti.pallas.report.diagnostics import Diagnostic, Place
from smalti.pallas.report.explanation import Explanation


def while_lowering(
  call: calls.Call, chip: chips.Chip, *, ask_libtpu: bool = True, explain: bool = False
) -> Kernel:
  """For a lowering rule. A thread of its own is free of the axes and the mesh around the call."""

  def check() -> Kernel:
    kernel = of(call, chip, functools.partial(explained, call, chip), ask_libtpu=ask_libtpu)
    if explain:
      kernel.explain()
    return kernel

  with concurrent.futures.ThreadPoolExecutor(1) as thread:
    return thread.submit(check).result()


def explained(call: calls.Call, chip: chips.Chip) -> Explanation:
  with call.context():
    return explanation.explain(call, chip)


def of(
  call: calls.Call, chip: chips.Chip, explain: Callable[[], Explanation], *, ask_libtpu: bool = True
) -> Kernel:
  with observers.muted():
    kernel = _kernel(call, chip, functools.cache(explain), ask_libtpu)
  # A line that is traced several times, or has two operands at fault, is reported once.
  distinct = {(d.code, d.file, d.line, d.message): d for d in kernel.diagnostics}.values()
  named = [dataclasses.replace(d, kernel=call.name, chip=chip.name) for d in distinct]
  return dataclasses.replace(kernel, diagnostics=named, chip=chip.name)


def _kernel(
  call: calls.Call, chip: chips.Chip, explain: Callable[[], Explanation], ask_libtpu: bool
) -> Kernel:
  try:
    nesting.admit(call.params)
  except nesting.TooDeep as error:
    deep = Diagnostic("error", "nesting", error.reason, Place.of(error.loc), nesting.HINT)
    return Kernel(call.name, call.place, [], [deep], None, Explanation)
  if call.platform not in (None, chip.platform):
    fitting = chips.CHIPS["tpu-v5e" if call.platform == "tpu" else "h100"]
    message = f"This is a {fitting.platform.upper()} kernel, and {chip} is not one of those."
    hint = f"Check it for a chip such as `{fitting}`."
    wrong = Diagnostic("error", "platform", message, call.place, hint)
    return Kernel(call.name, call.place, [], [wrong], None, Explanation)

  lowered = refusal = raised = verdict = None
  try:
    lowered = jax_lowering.lower(call, chip)
  except Exception as error:
    place = call.place if call.is_per_device else call.site
    refusal, raised = jax_lowering.diagnostic(error, "jax-lowering", chip, place), error
  try:
    budgets, findings = _rules(call, chip)
  except Exception:
    if refusal is None:
      raise
    budgets, findings = [], []  # A pipeline that JAX refuses cannot be expanded here either.
  if refusal:
    if chip.platform == "gpu" and "layout" in refusal.message.lower():
      refusal = _of_layouts(refusal, call, chip, explain)
    if not any(_says_the_same(ours, refusal) for ours in findings):
      findings.append(refusal)
  if chip.platform == "tpu" and ask_libtpu:
    verdict, findings = _second_opinion(call, chip, lowered, findings)
  return Kernel(call.name, call.place, budgets, findings, verdict, explain, refusal=raised)


def _of_layouts(
  refusal: Diagnostic, call: calls.Call, chip: chips.Chip, explain: Callable[[], Explanation]
) -> Diagnostic:
  """JAX knows which layouts it has, but seldom says which lines are at fault."""
  if conflict := explain().conflict:
    return gpu_rules.layout_conflict(conflict)
  if "possible set of layouts. This should" in refusal.message:
    with call.context():
      step = gpu_rules.uneven_array(Body(call))
    if step:
      fault = "An array must have a number of elements that is a multiple of 128."
      hint = jax_lowering.hint_for(fault, chip)
      return Diagnostic("error", refusal.code, f"{refusal.message} {fault}", step.place, hint)
  return refusal


def _rules(call: calls.Call, chip: chips.Chip) -> tuple[list[Budget], list[Diagnostic]]:
  if _are_symbolic(v.aval for v in call.jaxpr.invars):
    message = "A ref has a symbolic shape, so only JAX's lowering has checked this kernel."
    hint = "Check it with the sizes that it will be called with."
    return [], [Diagnostic("warning", "symbolic-shape", message, call.place, hint)]
  if call.on_sparse_core:
    return sparsecore.rules(call, chip, _rules)
  with call.context():
    body = Body(call)
  if backends.backend_of(call.params, chip.platform) is backends.Backend.TRITON:
    budgets = triton_rules.budgets(call, body, chip)
    return budgets, list(triton_rules.diagnose(call, budgets))
  if chip.platform == "gpu":
    budgets = gpu_rules.budgets(call, body, chip)
    return budgets, [
      *gpu_rules.diagnose(body, chip, budgets),
      *gpu_launch.diagnose(call, body, chip),
    ]
  budgets = tpu_memory.budgets(call, body, chip)
  return budgets, [
    *tpu_blocks.diagnose(call, body, chip),
    *tpu_grid.diagnose(call, body),
    *tpu_memory.diagnose(call, body, chip, budgets),
    *tpu_alignment.diagnose(body, chip),
    *tpu_bounds.diagnose(body),
    *tpu_values.diagnose(body, chip),
  ]


def _are_symbolic(types: Iterable[Any]) -> bool:
  return any(jax.export.is_symbolic_dim(n) for aval in types for n in getattr(aval, "shape", ()))


# The words by which an error of JAX's is known for one that a rule of ours has found.
_JAX_SAYS = {
  "block-shape": "block spec for",
  "smem-limit": "shared memory",
  "tmem-limit": "512",
}


def _says_the_same(ours: Diagnostic, theirs: Diagnostic) -> bool:
  if ours.code in _JAX_SAYS:
    return _JAX_SAYS[ours.code] in theirs.message.lower()
  if "automatically partitioned" in theirs.message:
    return False
  return ours.severity == "error" and (ours.file, ours.line) == (theirs.file, theirs.line)


# The faults of a kernel that compiles, and then computes the wrong thing.
_OF_RUNNING = "negative-index", "parallel-axis"


def _second_opinion(
  call: calls.Call, chip: chips.Chip, lowered: Any, findings: list[Diagnostic]
) -> tuple[str, list[Diagnostic]]:
  """What libtpu said, and the findings in its light: it has the last word."""
  if lowered is None:
    return "not asked: JAX cannot lower the kernel", findings
  if _are_symbolic([*call.in_avals, *call.out_avals]):
    return "not asked: the shapes are symbolic", findings
  if not jax_lowering.stands_alone(call):
    return "not asked: the kernel shares on-chip memory with another", findings
  try:
    complaint = libtpu.complaint(
      lowered, chip, call.devices.size if call.devices.manual_axes else 1, call.vmem_limit
    )
  except libtpu.NotAsked as reason:
    return f"not asked: {reason}", findings
  if complaint is None:
    return "accepted", [d for d in findings if d.code in _OF_RUNNING]
  # Alone, the kernel has its operands in HBM. In the program, XLA may have found room for them.
  may_fit = call.internal and "vmem" in complaint and any(d.code == "vmem-limit" for d in findings)
  if may_fit or any(d.severity == "error" for d in findings):
    return "refused", findings
  return "refused", [*findings, libtpu.diagnostic(complaint, call.place)]
