"""Calls a compiled kernel from a JAX lowering rule, giving it arrays in the form it expects."""

import contextvars
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from smalti.jaxlib_ext import call, host
from smalti.pallas.compat import abstract_values, modules
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Target
from smalti.pallas.integration import compiler, variables

# Libraries find their kernels in a lowered program by the target that they have on the chip.
_TARGETS = {
  Target.MOSAIC_TPU: call.MOSAIC_TPU,
  Target.MOSAIC_GPU: call.MOSAIC_GPU,
  Target.TRITON: call.TRITON,
}

# Of the call that is being lowered. `_call_p` itself is bound in this file.
_location: contextvars.ContextVar[ir.Location] = contextvars.ContextVar("location")

_call_p = jax.extend.core.Primitive("smalti_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)


def _target(behaves_as: Target) -> str:
  if behaves_as is Target.MOSAIC_TPU and not modules.tolerates_own_tpu_calls():
    return call.OWN
  return _TARGETS.get(behaves_as, call.OWN)


def _lower_call(
  ctx: Any, *operands: Any, load: Any, aliases: Any, fills: Any, out_avals: Any, **options: Any
) -> Sequence[Any]:
  del out_avals
  kernel, callbacks = load()
  with _location.get():
    return call.lower(
      ctx,
      kernel,
      operands,
      aliases=dict(aliases),
      fills=dict(fills),
      callbacks=callbacks,
      **options,
    )


mlir.register_lowering(_call_p, _lower_call, cacheable=False)


def _named(location: Any, name: str) -> ir.Location:
  """XLA names an instruction, in HLO and in profiles, for the last part of its location's name.

  JAX's locations are "primitive:"("scope/primitive"(the user's lines)).
  """
  if not isinstance(location, ir.NameLoc) or not isinstance(location.child_loc, ir.NameLoc):
    return location
  scope, slash, _ = location.child_loc.name_str.rpartition("/")
  named = ir.Location.name(scope + slash + name.replace("/", "_"), location.child_loc.child_loc)
  return ir.Location.name(location.name_str, named)


def _plain_aval(aval: avals.Aval) -> avals.Aval:
  """The array as XLA sees it: in the CPU's one memory space, and a semaphore as its count."""
  plain = abstract_values.in_device_memory(avals.contents(aval))
  return abstract_values.physical(plain) if avals.is_semaphore(aval.dtype) else plain


def _stored_aval(aval: avals.Aval) -> avals.Aval:
  """XLA packs types of two and four bits, and the tile IR gives each element a whole one."""
  if avals.is_complex(aval):
    return jax.core.ShapedArray(aval.shape, aval.dtype)
  type = avals.tile_type(_plain_aval(aval))
  narrow = type.dtype.bits in (2, 4)
  dtype = (jnp.int8 if type.dtype.kind == "int" else jnp.uint8) if narrow else type.dtype.numpy
  return jax.core.ShapedArray(type.shape, jnp.dtype(dtype))


def _to_stored(x: jax.Array) -> jax.Array:
  if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
    return jax.random.key_data(x)
  stored = _stored_aval(jax.typeof(x)).dtype
  if x.dtype != stored and jnp.issubdtype(x.dtype, jnp.floating):
    x = lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}")
  return x if x.dtype == stored else x.astype(stored)


def _from_stored(x: jax.Array, aval: avals.Aval) -> jax.Array:
  """A key is left as its words, which is how XLA holds it too."""
  dtype = avals.tile_type(_plain_aval(aval)).dtype
  if x.dtype == dtype.numpy or avals.is_complex(aval):
    return x
  if dtype.is_float:
    return lax.bitcast_convert_type(x.astype(f"uint{dtype.bits}"), dtype.numpy)
  return x.astype(dtype.numpy)


def _stored_fill(aval: avals.Aval, interface: Interface) -> bytes:
  """Of one element, or of either part of a complex one."""
  dtype = avals.tile_type(_plain_aval(aval)).dtype
  element = np.asarray(interface.semantics.fill.of(dtype)).astype(dtype.numpy)
  return (element if dtype.is_float else element.astype(_stored_aval(aval).dtype)).tobytes()


def rule(interface: Interface, metadata: Mapping[str, str] | None) -> Callable[..., Sequence[Any]]:
  """Compiles the kernel. The result takes a context and operands, and emits one call of it."""
  aliases, results = dict(interface.aliases), list(interface.out_avals)
  # The caller's arrays never change: aliasing one to an unused result makes XLA copy it.
  for index in interface.written_inputs():
    aliases[index] = len(results)
    results.append(interface.in_avals[index])
  kernel = compiler.load(interface.kernel)
  callbacks = host.Table(interface.callbacks) if interface.uses_host else None
  params = {
    "out_avals": tuple(map(_stored_aval, results)),
    "aliases": tuple(aliases.items()),
    "fills": tuple((i, _stored_fill(results[i], interface)) for i in interface.prefilled),
    "has_side_effect": interface.has_side_effect,
    "target": _target(interface.semantics.target),
    "metadata": metadata and json.dumps(dict(metadata), sort_keys=True, separators=(",", ":")),
    "load": lambda: (kernel, callbacks),  # JAX caches parameters, but holds a function weakly.
  }

  def with_conversions(*args: jax.Array) -> list[jax.Array]:
    extras = [make() for make in interface.extra_inputs.values()]
    passed = [*args, *extras]
    for index, shape in interface.narrowed.items():  # XLA folds this with the broadcast.
      passed[index] = lax.slice(passed[index], [0] * len(shape), shape)
    stored = _call_p.bind(*map(_to_stored, passed), **params)
    return [_from_stored(x, aval) for x, aval in zip(stored, interface.out_avals)]

  def lower(ctx: Any, *operands: Any) -> Sequence[Any]:
    avals_in, avals_out = ([*map(_plain_aval, side)] for side in (ctx.avals_in, ctx.avals_out))
    plain = ctx.replace(avals_in=avals_in, avals_out=avals_out)
    with variables.bound(_location, _named(ir.Location.current, interface.kernel.name)):
      return mlir.lower_fun(with_conversions)(plain, *operands)

  return lower
