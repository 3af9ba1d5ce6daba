"""Emits the XLA custom call that runs a loaded kernel."""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from smalti.jaxlib_ext import jit
from smalti.jaxlib_ext.runtime import _runtime

_TARGET = "smalti_kernel"
_COLLECTIVE_TARGET = "smalti_collective_kernel"

_registration_lock = threading.Lock()


def lower(
  ctx: mlir.LoweringRuleContext,
  kernel: jit.Kernel,
  operands: Sequence[ir.Value],
  *,
  aliases: Mapping[int, int] | None = None,
  has_side_effect: bool = False,
) -> Sequence[Any]:
  """Calls `kernel` from a lowering rule, on row-major `ctx.avals_in` and `ctx.avals_out`.

  Args:
    ctx: the rule's context.
    kernel: what to run. The lowering keeps it loaded, and so does each executable made from it.
    operands: one for each of `ctx.avals_in`.
    aliases: from an operand's index to that of the result that shares its buffer.
    has_side_effect: whether the call must stay though its results are unused. A collective
      kernel's always does, since it may write to other devices.
  """
  with _registration_lock:
    _register()
  ctx.module_context.add_keepalive(kernel)
  target, devices = _TARGET, _device_count(ctx)
  if kernel.handle.collective and devices > 1:
    _check_devices_can_meet(ctx, kernel, devices)
    target, has_side_effect = _COLLECTIVE_TARGET, True
    operands = [*operands, stablehlo.partition_id()]
    ctx = ctx.replace(avals_in=[*ctx.avals_in, jax.core.ShapedArray((), np.uint32)])
  rule = jax.ffi.ffi_lowering(
    target, operand_output_aliases=dict(aliases or {}), has_side_effect=has_side_effect
  )
  return rule(ctx, *operands, key=kernel.key, devices=np.int64(devices))


def set_max_threads(threads: int | None) -> None:
  """Caps the threads of each later call; None restores SMALTI_THREADS, or one for each core."""
  with _registration_lock:
    _register()
  _runtime.set_max_threads(_default_threads() if threads is None else threads)


def _default_threads() -> int:
  setting = os.environ.get("SMALTI_THREADS")
  if not setting:
    # XLA's pool has a thread for each device, even where there are fewer cores.
    return len(os.sched_getaffinity(0))
  if not setting.isdecimal() or not 0 < int(setting) < 2**31:
    raise ValueError(f"SMALTI_THREADS must be a positive integer, not {setting!r}.")
  return int(setting)


@functools.cache
def _register() -> None:
  _runtime.set_max_threads(_default_threads())
  capsules = _runtime.handlers()
  jax.ffi.register_ffi_type(
    "smalti_site", {"type_id": capsules["type_id"], "type_info": capsules["type_info"]}
  )
  for target, execute in (_TARGET, "execute"), (_COLLECTIVE_TARGET, "execute_collective"):
    stages = {"instantiate": capsules["instantiate"], "execute": capsules[execute]}
    jax.ffi.register_ffi_target(target, stages)


def _device_count(ctx: mlir.LoweringRuleContext) -> int:
  """How many devices run the program: the mesh's under `shard_map`, else those of the `jit`."""
  axes: Any = ctx.module_context.axis_context
  return int(axes.mesh.size if hasattr(axes, "mesh") else axes.num_devices)


def _check_devices_can_meet(
  ctx: mlir.LoweringRuleContext, kernel: jit.Kernel, devices: int
) -> None:
  name = kernel.handle.name
  if not hasattr(ctx.module_context.axis_context, "mesh"):
    raise ValueError(f"Kernel {name} reaches other devices, so it must be called in shard_map.")
  if jax.process_count("cpu") > 1 and devices > jax.local_device_count("cpu"):
    raise NotImplementedError(
      f"Kernel {name} reaches other devices, which must all be in one process. "
      f"Its mesh has {devices} devices, and this process has {jax.local_device_count('cpu')}."
    )
