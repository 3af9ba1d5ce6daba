"""Puts one kernel through every check for a chip, which must be the virtual chip meanwhile."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from smalti.pallas import chips
from smalti.pallas.check import (
  calls,
  explanation,
  gpu_rules,
  jax_lowering,
  libtpu,
  tpu_alignment,
  tpu_blocks,
  tpu_bounds,
  tpu_memory,
  tpu_values,
)
from smalti.pallas.check.walk import Body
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
    refusal, raised = jax_lowering.diagnostic(error, "jax-lowering", call.place), error
  try:
    budgets, findings = _rules(call, chip)
  except Exception:
    if refusal is None:
      raise
    budgets, findings = [], []  # A pipeline that JAX refuses cannot be expanded here either.
  if refusal:
    # JAX knows which relayouts it has, and our solver which two lines are at odds.
    is_of_layouts = chip.platform == "gpu" and "layout" in refusal.message.lower()
    if is_of_layouts and (conflict := explain().conflict):
      findings.append(gpu_rules.layout_conflict(conflict))
    if not any(_says_the_same(ours, refusal) for ours in findings):
      findings.append(refusal)
  if chip.platform == "tpu" and ask_libtpu:
    verdict, findings = _second_opinion(call, chip, lowered, findings)
  return Kernel(call.name, call.place, budgets, findings, verdict, explain, refusal=raised)


def _rules(call: calls.Call, chip: chips.Chip) -> tuple[list[Budget], list[Diagnostic]]:
  if call.on_sparse_core:
    return [], []
  with call.context():
    body = Body(call)
  if chip.platform == "gpu":
    budgets = gpu_rules.budgets(call, body, chip)
    return budgets, list(gpu_rules.diagnose(body, chip, budgets))
  budgets = tpu_memory.budgets(call, body, chip)
  return budgets, [
    *tpu_blocks.diagnose(call, body),
    *tpu_memory.diagnose(call, body, chip, budgets),
    *tpu_alignment.diagnose(body, chip),
    *tpu_bounds.diagnose(body),
    *tpu_values.diagnose(body, chip),
  ]


# The words by which an error of JAX's is known for one that a rule of ours has found.
_JAX_SAYS = {
  "block-shape": "block spec for",
  "layout-conflict": "layout",
  "smem-limit": "shared memory",
  "tmem-limit": "512",
}


def _says_the_same(ours: Diagnostic, theirs: Diagnostic) -> bool:
  if ours.code in _JAX_SAYS:
    return _JAX_SAYS[ours.code] in theirs.message.lower()
  return ours.severity == "error" and (ours.file, ours.line) == (theirs.file, theirs.line)


def _second_opinion(
  call: calls.Call, chip: chips.Chip, lowered: Any, findings: list[Diagnostic]
) -> tuple[str, list[Diagnostic]]:
  """What libtpu said, and the findings in its light: it has the last word."""
  if lowered is None:
    return "not asked: JAX cannot lower the kernel", findings
  if not jax_lowering.stands_alone(call):
    return "not asked: the kernel shares on-chip memory with another", findings
  try:
    complaint = libtpu.complaint(
      lowered, chip, call.devices.size if call.devices.manual_axes else 1
    )
  except libtpu.NotAsked as reason:
    return f"not asked: {reason}", findings
  if complaint is None:
    return "accepted", []
  # Alone, the kernel has its operands in HBM. In the program, XLA may have found room for them.
  may_fit = call.internal and "vmem" in complaint and any(d.code == "vmem-limit" for d in findings)
  if may_fit or any(d.severity == "error" for d in findings):
    return "refused", findings
  return "refused", [*findings, libtpu.diagnostic(complaint, call.place)]
