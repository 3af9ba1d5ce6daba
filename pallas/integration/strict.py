"""Under `strict`, refuses a kernel as its chip would, before it is compiled."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from smalti.pallas.check import calls, verdict
from smalti.pallas.chips import Chip
from smalti.pallas.integration import compiler_options, environment, settings, virtual_chip
from smalti.pallas.report import check_text
from smalti.pallas.report.check_report import Kernel
from smalti.pallas.report.diagnostics import Diagnostic

LISTENERS: list[Callable[[Diagnostic], None]] = []  # Each hears of every finding.


def admit(ctx: Any, params: Mapping[str, Any]) -> None:
  current = settings.current()
  if not (current and current.strict and current.chip) or "cpu" not in ctx.module_context.platforms:
    return
  if virtual_chip.is_for_host(ctx):
    return
  call, chip = calls.Call.of(ctx, params), current.chip
  kernel = _judged(call, chip)
  # `Lowered.compile` takes options too, and may yet raise the limit of VMEM or lower it.
  is_deferred = any(found.code == "vmem-limit" for found in kernel.diagnostics)
  is_deferred &= all(found.code == "vmem-limit" for found in _errors(kernel))
  is_deferred &= not compiler_options.is_compiling()

  def at_compilation() -> None:
    if (limit := compiler_options.vmem_limit()) != call.vmem_limit:
      _enforce(_judged(dataclasses.replace(call, vmem_limit=limit), chip), chip)
    elif is_deferred:
      _enforce(kernel, chip)

  if chip.platform == "tpu":
    compiler_options.at_compilation(ctx, at_compilation)
  if not is_deferred:
    _enforce(kernel, chip)


def _judged(call: calls.Call, chip: Chip) -> Kernel:
  # libtpu takes seconds to start, so unless it is asked for, it only gets to overrule a refusal.
  kernel = verdict.while_lowering(call, chip, ask_libtpu=bool(environment.libtpu()))
  if _errors(kernel) and not kernel.refusal and environment.libtpu() is None:
    kernel = verdict.while_lowering(call, chip, ask_libtpu=True)
  return kernel


def _enforce(kernel: Kernel, chip: Chip) -> None:
  for found in kernel.diagnostics:
    for listener in LISTENERS:
      listener(found)
  if errors := _errors(kernel):
    error = kernel.refusal or jax.errors.JaxRuntimeError(_as_on_the_chip(kernel, errors[0], chip))
    error.add_note(f"{chip} refuses kernel `{kernel.name}` at {kernel.place}:")
    for found in errors:
      error.add_note(check_text.diagnostic(found))
    raise error
  for found in kernel.diagnostics:
    text = f"[{found.code}] {found.message} {found.hint} (kernel `{kernel.name}` on {chip})"
    warnings.warn_explicit(text, UserWarning, found.file, found.line)


def _errors(kernel: Kernel) -> list[Diagnostic]:
  return [found for found in kernel.diagnostics if found.severity == "error"]


def _as_on_the_chip(kernel: Kernel, error: Diagnostic, chip: Chip) -> str:
  """It starts as the chip's own message does, since tests and autotuners match that."""
  ours = f"{error.message} At {error.place}."
  for budget in kernel.budgets:
    if error.code == f"{budget.space}-limit" and chip.platform == "tpu":
      need, limit, excess = map(_size, (budget.bytes, budget.limit, budget.bytes - budget.limit))
      return (
        f"RESOURCE_EXHAUSTED: Ran out of memory in memory space {budget.space} while allocating on "
        f"stack for %{kernel.name}. Scoped allocation with size {need} and limit {limit} exceeded "
        f"scoped {budget.space} limit by {excess}. {ours}"
      )
  if error.code.endswith("-limit"):
    return f"RESOURCE_EXHAUSTED: {ours}"
  return f"INTERNAL: Mosaic failed to compile {chip.platform.upper()} kernel: {ours}"


def _size(count: int) -> str:
  return f"{count / 2**20:.2f}M" if count >= 2**20 else f"{count / 2**10:.1f}K"
