"""MLIR modules, outside JAX's own lowering and compilation of a function."""

import functools
from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib import xla_client

from smalti.pallas.compat import probe


def custom_call(ctx: Any, target: str, operands: Sequence[Any]) -> Sequence[Any]:
  """Lowers the equation of `ctx` as a call of `target`, for a module that will never run."""
  types = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out]
  return mlir.custom_call(target, result_types=types, operands=operands).results


def compile_for(devices: Sequence[Any], text: str, options: Any) -> None:
  """Has the compiler of `devices`, which need not be present, compile the module in `text`."""
  with mlir.make_ir_context():
    module, targets = mlir.ir.Module.parse(text), xla_client.DeviceList(tuple(devices))
    devices[0].client.compile(module, executable_devices=targets, compile_options=options)


def context_with_every_dialect() -> Any:
  context = mlir.make_ir_context()
  context.append_dialect_registry(mlir.upstream_dialects)
  context.load_all_available_dialects()
  return context


def portable_rule(primitive: Any) -> Any:
  """The lowering rule that JAX has for `primitive` on every platform."""
  return mlir._lowerings[primitive].rule


def compiler_options(lowered: Any) -> Sequence[tuple[str, Any]]:
  """Those that the `jit` of a `jax.stages.Lowered` was given."""
  return lowered._lowering._compiler_options_kvs


@functools.cache
def tolerates_own_tpu_calls() -> bool:
  """Whether JAX can make a cache's key of a `tpu_custom_call` that holds no Mosaic module.

  The target is marked as `jaxlib_ext.call` marks it. JAX 0.11 overlooks the mark.
  """
  strip = probe.find("jax._src.cache_key:_strip_mosaic_debug_info")
  if strip is None:
    return True
  attributes = 'backend_config = "", call_target_name = "tpu_custom_call" : i8'
  with mlir.make_ir_context():
    module = mlir.ir.Module.parse(f'"stablehlo.custom_call"() {{{attributes}}} : () -> ()')
    try:
      strip(module)
    except RuntimeError:
      return False
  return True
