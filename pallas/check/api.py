"""`smalti.check`: finds a function's kernels, and puts each through every check for its chip."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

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
from smalti.pallas.integration import activation
from smalti.pallas.report.budget import Budget
from smalti.pallas.report.check_report import Kernel, Report
from smalti.pallas.report.diagnostics import Diagnostic, Place
from smalti.pallas.report.explanation import Explanation

DEFAULT_CHIP = "tpu-v5e"


def check(fn: Callable[..., Any], *args: Any, chip: str = DEFAULT_CHIP) -> Report:
  """Tells whether `chip` would take each kernel that `fn` calls. Nothing runs.

  Args:
    fn: a function that JAX can trace. Meanwhile, CPU devices appear to be `chip`.
    *args: its arguments: pytrees of arrays or of `jax.ShapeDtypeStruct`s.
    chip: one of those that `smalti info` lists.

  Returns:
    A report, with `ok`, `diagnostics` and `kernels`. It prints as text, shows in a notebook, and
    has `to_json()` and `to_html()`.
  """
  target = real_chip(chip)
  if not callable(fn):
    raise TypeError(f"`check` takes a function and then its arguments, but got {fn!r} first.")
  with contextlib.suppress(ValueError):  # Some callables have no signature.
    inspect.signature(fn, follow_wrapped=False).bind(*args)
  jax.tree.map(jax.typeof, args)  # An argument that is no array is the caller's mistake.
  found: list[calls.Call] = []
  failures, caller = [], inspect.currentframe().f_back  # type: ignore[union-attr]
  here = Place(caller.f_code.co_filename, caller.f_lineno) if caller else Place()
  with as_if_on(target):
    code = "trace"
    try:
      traced = jax.jit(lambda *args: fn(*args)).trace(*args)
      code = "jax-lowering"
      calls.find(traced, target, found.append)
    except Exception as error:
      failures.append(jax_lowering.diagnostic(error, code, here))
  return check_calls(found, target, failures)


def real_chip(name: str) -> chips.Chip:
  if (chip := chips.lookup(name)) is None:
    raise ValueError(f"A check needs a chip to check for: one of {', '.join(chips.CHIPS)}.")
  return chip


def check_calls(
  found: Iterable[calls.Call], chip: chips.Chip, failures: Iterable[Diagnostic] = ()
) -> Report:
  """A kernel that is called many times on the same shapes is reported once."""
  admitted, failures = [], list(failures)
  for call in found:
    try:
      nesting.admit(call.params)
      admitted.append(call)
    except nesting.TooDeep as error:
      place = Place.of(error.loc)
      failures.append(
        Diagnostic("error", "nesting", error.reason, place, nesting.HINT, kernel=call.name)
      )
  with as_if_on(chip):
    kernels = [_kernel(call, chip) for call in calls.distinct(admitted)]
  return Report(chip.name, kernels, [*failures, *(d for k in kernels for d in k.diagnostics)])


@contextlib.contextmanager
def as_if_on(chip: chips.Chip) -> Iterator[None]:
  """The CPU stands in even on a machine with an accelerator, which may be of another kind."""
  with activation.enabled(chip.name), jax.default_device(jax.local_devices(backend="cpu")[0]):
    yield


def _explain(call: calls.Call, chip: chips.Chip) -> Explanation:
  with as_if_on(chip), call.context():
    return explanation.explain(call, chip)


def _kernel(call: calls.Call, chip: chips.Chip) -> Kernel:
  explain = functools.cache(functools.partial(_explain, call, chip))
  if call.platform not in (None, chip.platform):
    fitting = next(c for c in chips.CHIPS.values() if c.platform == call.platform)
    message = f"This is a {fitting.platform.upper()} kernel, and {chip} is not one of those."
    hint = f"Check it for a chip such as `{fitting}`."
    wrong = Diagnostic("error", "platform", message, call.place, hint, kernel=call.name)
    return Kernel(call.name, call.place, [], [wrong], None, Explanation)

  lowered = refusal = verdict = None
  try:
    lowered = jax_lowering.lower(call, chip)
  except Exception as error:
    refusal = jax_lowering.diagnostic(error, "jax-lowering", call.place)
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
  if chip.platform == "tpu":
    verdict, findings = _second_opinion(call, chip, lowered, findings)
  # A line that is traced several times, or has two operands at fault, is reported once.
  distinct = {(d.code, d.file, d.line, d.message): d for d in findings}.values()
  named = [dataclasses.replace(d, kernel=call.name) for d in distinct]
  return Kernel(call.name, call.place, budgets, named, verdict, explain)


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
