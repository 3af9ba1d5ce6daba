"""For the runtime's tests: turns a little LLVM IR into a JAX function."""

import gc
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
from jax.interpreters import mlir
from llvmlite import binding as llvm

from smalti.jaxlib_ext import call, jit

_DECLARATIONS = """
declare i64 @smalti_next_task(ptr, i64)
declare void @smalti_fail(ptr, ptr, ptr)
declare void @smalti_print(ptr, ptr, ptr)
declare i32 @smalti_poll(ptr)
declare void @smalti_signal(ptr, ptr, i64)
declare i32 @smalti_wait(ptr, ptr, i64, i64, ptr, ptr)
declare i64 @smalti_device(ptr)
declare i64 @smalti_device_count(ptr)
declare ptr @smalti_peer(ptr, ptr, i64, ptr, ptr)
"""
_PRINTING = jax.make_jaxpr(lambda: jax.debug.print(""))().effects


def program(body: str, *, text: str = "", extra: str = "", **fields: Any) -> jit.Program:
  """Compiles the body of a `smalti_main` with one operand `%x`, one result `%y`, and `@text`."""
  encoded = "".join(f"\\{byte:02x}" for byte in text.encode() + b"\0")
  source = f"""
    {_DECLARATIONS}
    {extra}
    @text = private constant [{len(encoded) // 3} x i8] c"{encoded}"
    define i32 @smalti_main(ptr %ctx, ptr %buffers, ptr %arena) {{
    entry:
      %x = load ptr, ptr %buffers
      %second = getelementptr ptr, ptr %buffers, i64 1
      %y = load ptr, ptr %second
      {body}
    }}"""
  llvm.initialize_native_target()
  llvm.initialize_native_asmprinter()
  machine = llvm.Target.from_default_triple().create_target_machine(
    opt=0, reloc="pic", codemodel="small"
  )
  return jit.Program(machine.emit_object(llvm.parse_assembly(source)), **fields)


def key(code: jit.Program) -> str:
  return hashlib.sha256(code.to_bytes()).hexdigest()


def unload_unused(others: int = 40) -> None:
  """Loads enough other kernels that only those still in use stay."""
  gc.collect()
  code = program("ret i32 0")
  for _ in range(others):
    jit.load(os.urandom(8).hex(), lambda: code)


def run(
  code: jit.Program, x: jax.Array, *, in_place: bool = False, has_side_effect: bool = False
) -> jax.Array:
  """Runs `code` under `jit`, with a result of the operand's type."""
  aliases = ((0, 0),) if in_place else ()
  return _run_p.bind(x, code=code, results=1, aliases=aliases, has_side_effect=has_side_effect)[0]


def run_for_effect(code: jit.Program, x: jax.Array) -> None:
  """Runs `code` under `jit`, with no result."""
  _run_p.bind(x, x, code=code, results=0, aliases=(), has_side_effect=True)


def _abstract_eval(x: Any, *_: Any, results: int, **params: Any) -> tuple[list[Any], set[Any]]:
  # An effect that JAX can lower keeps it from dropping a call with no results.
  return [x] * results, set() if results else set(_PRINTING)


def _lower(
  ctx: mlir.LoweringRuleContext,
  *operands: Any,
  code: jit.Program,
  results: int,
  aliases: tuple[tuple[int, int], ...],
  has_side_effect: bool,
) -> Sequence[Any]:
  kernel = jit.load(key(code), lambda: code)
  return call.lower(ctx, kernel, operands, aliases=dict(aliases), has_side_effect=has_side_effect)


_run_p = jax.extend.core.Primitive("run_program")
_run_p.multiple_results = True
_run_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_run_p, _lower, platform="cpu")
