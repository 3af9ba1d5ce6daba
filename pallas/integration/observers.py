"""Shows the kernels that a program lowers to those who check, record or list them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from smalti.pallas.compat import jaxprs, patches, programs
from smalti.pallas.integration import variables

_Observer = TypeVar("_Observer")

# Each gets the context and the parameters of a kernel's lowering rule, for whatever platform.
OF_KERNELS: list[Callable[[Any, Mapping[str, Any]], None]] = []
# Each gets the context, operands and parameters of every call that is compiled, and may add to it.
OF_CALLS: list[Callable[[Any, Sequence[Any], Mapping[str, Any]], None]] = []
# Each gets a `jax.stages.Traced` whose results' types were asked for, as `jax.eval_shape` does.
OF_SHAPES: list[Callable[[Any], None]] = []

program: contextvars.ContextVar[Any] = contextvars.ContextVar("program", default=None)
_muted = contextvars.ContextVar("muted", default=False)


@contextlib.contextmanager
def added(observers: list[_Observer], observer: _Observer) -> Iterator[None]:
  observers.append(observer)
  try:
    yield
  finally:
    observers.remove(observer)


def muted() -> contextlib.AbstractContextManager[None]:
  """For what Smalti itself lowers, which is no part of the program."""
  return variables.bound(_muted, True)


def show_kernel(ctx: Any, params: Mapping[str, Any]) -> None:
  for observe in () if _muted.get() else OF_KERNELS:
    observe(ctx, params)


def install() -> None:
  def noting_program(lower_module: Callable[..., Any], name: str, jaxpr: Any, **kw: Any) -> Any:
    with variables.bound(program, programs.parts(jaxpr)[0]):
      return lower_module(name, jaxpr, **kw)

  def showing(original: property, traced: Any) -> Any:
    if OF_SHAPES and jaxprs.is_outside_any_trace() and not _muted.get():
      with muted():
        for observe in OF_SHAPES:
          observe(traced)
    return original.__get__(traced)

  patches.MODULE_LOWERING.wrap(noting_program)
  patches.RESULT_TYPES.apply(lambda _, original: property(lambda traced: showing(original, traced)))
