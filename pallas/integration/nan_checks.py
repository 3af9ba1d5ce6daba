"""Makes `jax_debug_nans` and `jax_debug_infs` name the kernel whose result is invalid.

JAX finds the culprit by running a jitted function again without `jit`. It runs a kernel through
`jit` even then, and so would recurse without end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from smalti.pallas.compat import patches
from smalti.pallas.frontend import grid_call
from smalti.pallas.integration import settings


def install() -> None:
  patches.EAGER_KERNEL.wrap(_run_and_check)


def _run_and_check(run: Callable[..., Any], *args: Any, **params: Any) -> Sequence[jax.Array]:
  tests = {"nan": jnp.isnan} if jax.debug_nans.value else {}
  tests |= {"inf": jnp.isinf} if jax.debug_infs.value else {}
  if not tests or settings.current() is None:
    return run(*args, **params)
  with jax.debug_nans(False), jax.debug_infs(False):
    results = run(*args, **params)
  for index, result in enumerate(results):
    for kind, test in tests.items():
      if jnp.issubdtype(result.dtype, jnp.inexact) and test(result).any():
        kernel = grid_call.kernel_of_call(params)
        raise FloatingPointError(
          f"invalid value ({kind}) encountered in output {index} of kernel `{kernel.name}` "
          f"at {kernel.loc}"
        )
  return results
