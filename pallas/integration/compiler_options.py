"""Takes the `compiler_options` that are meant for a virtual chip's compiler.

The CPU's compiler knows the GPU's options and refuses the TPU's, so those are kept from it. The one
that bears on whether a kernel compiles, the limit of VMEM, is passed to the checks.
"""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from smalti.jaxlib_ext import call
from smalti.pallas.compat import devices, modules, patches
from smalti.pallas.integration import settings, variables

VMEM_LIMIT = "xla_tpu_scoped_vmem_limit_kib"

_Options = Sequence[tuple[str, Any]]

# The TPU's compiler has no list of its options to ask for, and not all of them say `tpu`.
_UNKNOWN_TO_THE_CPU = re.compile(r"No such compile option: '((?:xla|megascale)_(?!cpu_|gpu_)\w+)'")

# Part of the key of JAX's caches, so that a program is lowered, and checked, under each limit.
_vmem_limit = jax.make_user_context(None)
_is_compiling = contextvars.ContextVar("is_compiling", default=False)


def is_compiling() -> bool:
  """If so, what is being lowered is part of a `custom_partitioning`, whose options are final."""
  return _is_compiling.get()


def vmem_limit() -> int | None:
  """In bytes, if the program that is being lowered or compiled sets one."""
  return _vmem_limit.value


@dataclasses.dataclass(frozen=True)
class _AtCompilation:
  run: Callable[[], None]

  def __reduce__(self) -> tuple[Any, ...]:
    return tuple, ()  # It is pickled with the executable, which has no more use for it.


def at_compilation(ctx: Any, run: Callable[[], None]) -> None:
  """Has `run` called before the module of `ctx` is compiled, when all its options are known."""
  ctx.module_context.add_keepalive(_AtCompilation(run))


def of(lowered: Any) -> contextlib.AbstractContextManager[Any]:
  """Puts the options of a `jax.stages.Lowered` in force, for the parts that are lowered later."""
  return _in_force(modules.compiler_options(lowered))


def install() -> None:
  patches.PROGRAM_LOWERING.wrap(_lower)
  patches.PROGRAM_COMPILATION.wrap(_noting_compilation)


def _is_for_a_tpu() -> bool:
  current = settings.current() if settings.is_on() else None
  return bool(current and current.chip and current.chip.platform == "tpu")


def _in_force(options: _Options) -> contextlib.AbstractContextManager[Any]:
  given = dict(options).get(VMEM_LIMIT)
  if given is None or not _is_for_a_tpu():
    return contextlib.nullcontext()
  if not re.fullmatch(r"-1|\d+", str(given)):
    raise ValueError(f"The compiler option {VMEM_LIMIT} is a whole number of KiB, not {given!r}.")
  return _vmem_limit(int(given) << 10 if int(given) >= 0 else None)


def _lower(lower: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
  with _in_force(keywords["compiler_options_kvs"]):
    return lower(*args, **keywords)


def _noting_compilation(*args: Any, **keywords: Any) -> Any:
  with variables.bound(_is_compiling, True):
    return _compile(*args, **keywords)


def _compile(
  compile: Callable[..., Any], *args: Any, compiler_options_kvs: _Options, **keywords: Any
) -> Any:
  options = dict(compiler_options_kvs)
  call.check_devices(keywords["keepalive"] or (), keywords["device_list"] or ())
  is_virtual = _is_for_a_tpu() and devices.real_platform(keywords["backend"].devices()[0]) == "cpu"
  with _in_force(compiler_options_kvs):
    for kept in keywords["keepalive"] or ():
      if isinstance(kept, _AtCompilation):
        kept.run()
    if is_virtual:
      options = {name: value for name, value in options.items() if not name.startswith("xla_tpu_")}
    while True:
      try:
        return compile(*args, compiler_options_kvs=tuple(options.items()), **keywords)
      except jax.errors.JaxRuntimeError as error:
        refused = _UNKNOWN_TO_THE_CPU.search(str(error))
        if not (is_virtual and refused and refused[1] in options):
          raise
        del options[refused[1]]
