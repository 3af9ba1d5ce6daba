"""Keeps the author's lines on the equations of a function that is traced during a transformation.

While JAX transforms an equation, it gives that equation's traceback to all that it traces. A kernel
that is first traced then, as in the backward pass of a `custom_vjp`, would have one line on every
equation. JAX empties the name stack when it starts a jaxpr, so the traceback is dropped there too.
"""

import contextlib
from collections.abc import Iterator

from smalti.pallas.compat.jax_internals import source_info_util
from smalti.pallas.integration import settings


def install() -> None:
  reset_name_stack = source_info_util.reset_name_stack

  @contextlib.contextmanager
  def reset_source_info() -> Iterator[None]:
    with reset_name_stack():
      if not settings.is_on():
        yield
        return
      # Leaving `reset_name_stack` restores the whole context.
      source_info_util._source_info_context.context = source_info_util.new_source_info()
      yield

  source_info_util.reset_name_stack = reset_source_info
