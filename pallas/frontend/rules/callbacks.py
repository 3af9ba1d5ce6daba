"""Rules for JAX's callbacks, `jax.debug.breakpoint` among them. They run in the grid's order."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.pallas.compat import debugging
from smalti.pallas.frontend import avals, refs
from smalti.pallas.frontend.lowering import COMMON, COMPLEX, RULES, Context, Lowered, rule
from smalti.pallas.frontend.semantics import Target


@rule("debug_callback", ignores="effect partitioned")
def _debug_callback(ctx: Context, *args: Lowered, callback: Callable[..., Any]) -> list[ir.Value]:
  if ctx.semantics.strict and ctx.semantics.target is Target.MOSAIC_TPU:
    warnings.warn(f"The callback at {ctx.b.loc} will not run, as on a real TPU.", stacklevel=1)
    return []
  return _callback(ctx, *args, callback=callback)


@rule("pure_callback", "io_callback", ignores="result_avals sharding vmap_method ordered")
def _callback(ctx: Context, *args: Lowered, callback: Callable[..., Any]) -> list[ir.Value]:
  if ctx.semantics.strict:
    raise avals.Unsupported(f"{ctx.semantics.target.value} cannot call Python from a kernel")
  b, interface = ctx.b, ctx.interface
  for x in args:  # A breakpoint passes every variable in sight, and gets what each ref holds.
    b.op(ops.SendToHost(b.spill(x.load(b) if isinstance(x, refs.Ref) else x)))
  b.op(ops.CallHost(len(interface.callbacks), message="a callback has raised an exception"))
  in_avals = [avals.contents(aval) for aval in ctx.in_avals]
  interface.callbacks.append(_OnBytes(callback, in_avals, ctx.out_avals, jax.enable_x64.value))
  interface.uses_host = True
  interface.has_side_effect |= ctx.eqn.primitive.name != "pure_callback"
  results = [b.alloc(type.shape, type.dtype) for type in map(avals.tile_type, ctx.out_avals)]
  for ref in results:
    b.op(ops.ReceiveFromHost(ref))
  return [b.load(ref) for ref in results]


for _name in "debug_callback", "pure_callback", "io_callback":
  RULES[COMPLEX][_name] = RULES[COMMON][_name]


@dataclasses.dataclass(frozen=True)
class _OnBytes:
  """Calls a callback as JAX would, with the bytes of tiles for its arguments and results."""

  callback: Callable[..., Sequence[Any]]
  in_avals: Sequence[avals.Aval]
  out_avals: Sequence[avals.Aval]
  x64: bool  # The thread that runs the kernel may not be the one that set it.

  def __call__(self, data: bytes) -> bytes:
    arrays, offset = [], 0
    for aval in self.in_avals:
      stored = np.frombuffer(
        data, _stored_dtype(aval), math.prod(avals.tile_type(aval).shape), offset
      )
      arrays.append(_from_stored(stored, aval))
      offset += stored.nbytes
    results: list[Any] = []

    def run(*args: jax.Array) -> None:
      keyed = [_as_key(x, aval) for x, aval in zip(args, self.in_avals)]
      results.extend(map(_to_stored, self._checked(self.callback(*keyed)), self.out_avals))

    with jax.enable_x64(self.x64):
      debugging.call_as_callback(run, arrays)
    return b"".join(results)

  def _checked(self, results: Sequence[Any]) -> list[np.ndarray]:
    if len(results) != len(self.out_avals):
      raise ValueError(f"It returned {len(results)} results in place of {len(self.out_avals)}.")
    arrays = [np.asarray(x) for x in results]
    arrays = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
    for i, (x, aval) in enumerate(zip(arrays, self.out_avals)):
      if (x.shape, x.dtype) != (aval.shape, aval.dtype):
        raise ValueError(
          f"Its result {i} has the shape {x.shape} and the dtype {x.dtype}, in place of "
          f"{aval.shape} and {aval.dtype}."
        )
    return arrays


def _stored_dtype(aval: avals.Aval) -> np.dtype:
  """An integer narrower than a byte is extended to one."""
  dtype = avals.tile_type(aval).dtype
  if dtype.is_integer and dtype.bits < 8:
    return np.dtype(np.int8 if dtype.kind == "int" else np.uint8)
  return np.dtype(dtype.numpy)


def _from_stored(stored: np.ndarray, aval: avals.Aval) -> np.ndarray:
  if avals.is_complex(aval):
    return stored.copy().view(aval.dtype).reshape(aval.shape)
  type = avals.tile_type(aval)
  return stored.astype(type.dtype.numpy).reshape(type.shape)


def _to_stored(x: np.ndarray, aval: avals.Aval) -> bytes:
  return (x if avals.is_complex(aval) else x.astype(_stored_dtype(aval))).tobytes()


def _as_key(x: jax.Array, aval: avals.Aval) -> jax.Array:
  is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
  return jax.random.wrap_key_data(x, impl=debugging.key_implementation(aval.dtype)) if is_key else x
