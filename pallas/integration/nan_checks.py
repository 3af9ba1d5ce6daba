"""Makes `jax_debug_nans` and `jax_debug_infs` say where in a kernel an invalid value was made.

JAX finds the culprit by running a jitted function again without `jit`. Once that leads to a kernel,
it is run a third time, compiled with `mosaic/sanitize/trace_invalid.py`. So the flags cost nothing
until they fire.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from smalti.mosaic.ir import ops
from smalti.mosaic.sanitize import trace_invalid
from smalti.pallas.compat import launches, patches
from smalti.pallas.frontend import grid_call
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.integration import settings

_TESTS = {"nan": jnp.isnan, "inf": jnp.isinf}
# JAX's errors for what it does not take apart, or finds nothing in, and which may hold kernels.
_OPAQUE = re.compile(r"encountered in (scan|while|cond|sharded computation\.)$|de-optimized")

# The kinds of value that this thread's kernels trace. It is part of `jit`'s cache key.
_traced = jax.make_user_context(())


def install() -> None:
  patches.EAGER_KERNEL.wrap(_run_and_check)
  patches.EAGER_CUSTOM_VMAP.wrap(_keep_checking)
  patches.NAN_SEARCH.wrap(_search_in_kernels)


def configure(interface: Interface) -> None:
  """Has the kernel trace invalid values, if it is being run again for that."""
  if kinds := _traced.value:
    interface.kernel.traced_values, interface.kernel.checks = kinds, None
    for op in interface.kernel.body.ops:
      if isinstance(op, ops.Operand) and op.index in interface.aliases:
        op.aliased = True


@contextlib.contextmanager
def _unchecked() -> Iterator[None]:
  with jax.debug_nans(False), jax.debug_infs(False):
    yield


def _trace(kind: str, run: Callable[[], Any]) -> str:
  """The report of the first kernel whose result has a value of this kind, if one is to be had."""
  try:
    with _unchecked(), _traced((kind,)):
      jax.block_until_ready(run())
  except Exception as error:  # Any other, such as for a donated argument, must not hide JAX's.
    device = r"(device \d+: )?"
    found = re.search(f"(?s){device}{trace_invalid.HEADING}.*", str(error))
    return f"\n{found[0]}".rstrip() if found else ""
  return ""


def _run_and_check(run: Callable[..., Any], *args: Any, **params: Any) -> Sequence[jax.Array]:
  """JAX runs a kernel through `jit` even while it looks for the culprit, and so would recurse."""
  kinds = ["nan"] * jax.debug_nans.value + ["inf"] * jax.debug_infs.value
  if not kinds or settings.current() is None:
    return run(*args, **params)
  refs = {i: x for i, x in enumerate(args) if isinstance(x, jax.Ref) and _is_inexact(x)}
  with _unchecked():
    before = {i: ref[...] for i, ref in refs.items()}
    results = run(*args, **params)
    outputs = {f"output {i}": x for i, x in enumerate(results) if _is_inexact(x)}
    updated = {f"ref {i}": ref[...] for i, ref in refs.items()}

  def run_again() -> Any:
    copies = [jax.new_ref(before[i]) if i in refs else x for i, x in enumerate(args)]
    return run(*copies, **params), [copies[i][...] for i in refs]

  for kind, (name, x) in itertools.product(kinds, (outputs | updated).items()):
    if _TESTS[kind](x).any():
      kernel, report = grid_call.kernel_of_call(params), _trace(kind, run_again)
      # A ref may hold poison that a later kernel will overwrite.
      if name in outputs or trace_invalid.ORIGIN in report:
        raise FloatingPointError(
          f"invalid value ({kind}) encountered in {name} of kernel `{kernel.name}` at "
          f"{kernel.loc}{report}"
        )
  return results


def _keep_checking(run: Callable[..., Any], *args: Any, call: Any, **params: Any) -> Any:
  if jax.debug_nans.value and settings.is_on():
    if any(eqn.primitive is launches.MESH_CALL for eqn in call.eqns):
      return jax.core.eval_jaxpr(call.jaxpr, call.consts, *args)
  return run(*args, call=call, **params)


def _is_inexact(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jnp.inexact)


def _search_in_kernels(
  search: Callable[..., Any], error: Any, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
  """Goes on where JAX's search stops, at a loop, a conditional or a `shard_map`."""
  try:
    return search(error, function, args, kwargs)
  except FloatingPointError as found:
    is_explained = trace_invalid.HEADING in str(found)
    if settings.is_on() and _OPAQUE.search(str(found)) and not is_explained:
      whole = jax.jit(lambda: function(*args, **kwargs))
      found.args = (f"{found}{_trace(error.ty, whole)}",)
    raise
