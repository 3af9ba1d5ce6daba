"""Turns LLVM IR text into machine code.

The IR arrives vectorised and unrolled, so the pipeline is short. The backend shares common
subexpressions, hoists invariants and reduces strength by itself; on matmul and attention, LLVM's
standard pipelines and higher backend levels take longer and leave the hot loops much the same.
"""

import contextlib
import functools
from collections.abc import Iterator

import llvmlite.binding as llvm

from smalti.mosaic.cpu.llvm.target import Target


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
  """Shared between threads, which is safe because llvmlite makes one call into LLVM at a time."""
  llvm.initialize_all_targets()
  llvm.initialize_all_asmprinters()
  return llvm.Target.from_triple(target.triple).create_target_machine(
    target.cpu, target.features, opt=1, reloc="pic", codemodel="small"
  )


@functools.cache
def _passes() -> llvm.ModulePassManager:
  """Made once, because llvmlite never frees a pass manager."""
  passes = llvm.create_new_module_pass_manager()
  passes.add_sroa_pass()
  passes.add_instruction_combine_pass()
  passes.add_simplify_cfg_pass()
  return passes


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
  # A builder keeps pointers into the run that used it, so it cannot be used again.
  with (
    llvm.create_pipeline_tuning_options(speed_level=1) as options,
    llvm.create_pass_builder(machine, options) as builder,
  ):
    _passes().run(module, builder)


@contextlib.contextmanager
def _optimized(module_text: str, target: Target) -> Iterator[llvm.ModuleRef]:
  machine = _machine(target)
  header = f'target triple = "{target.triple}" target datalayout = "{machine.target_data}" '
  # A context never frees its types and constants, so each module gets its own.
  with (
    llvm.create_context() as context,
    llvm.parse_assembly(header + module_text, context) as module,
  ):
    module.verify()  # On invalid IR the passes would crash the process.
    _run_passes(module, machine)
    yield module


def optimize(module_text: str, target: Target) -> str:
  """The IR as the backend gets it."""
  with _optimized(module_text, target) as module:
    return str(module)


def to_assembly(module_text: str, target: Target) -> str:
  with _optimized(module_text, target) as module:
    return _machine(target).emit_assembly(module)


def to_object(module_text: str, target: Target) -> bytes:
  """A position-independent object file."""
  with _optimized(module_text, target) as module:
    return _machine(target).emit_object(module)
