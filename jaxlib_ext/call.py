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

# Each target's handler; runtime/handlers.h says how they differ.
_HANDLERS = {
  "smalti_kernel": "execute",
  "smalti_sharded_kernel": "execute_sharded",
  "smalti_collective_kernel": "execute_collective",
}
_WORD = jax.core.ShapedArray((), np.dtype(np.uint32))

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
  axes: Any = ctx.module_context.axis_context
  in_shard_map = hasattr(axes, "mesh")
  devices = axes.mesh.size if in_shard_map else axes.num_devices
  target = "smalti_kernel"
  if devices > 1 and in_shard_map and axes.manual_axes == set(axes.mesh.axis_names):
    if kernel.handle.collective:
      _check_one_process(kernel, devices)
      target, has_side_effect = "smalti_collective_kernel", True
      operands = [*operands, stablehlo.partition_id()]
      ctx = ctx.replace(avals_in=[*ctx.avals_in, _WORD])
    elif not _spans_processes(devices):
      target = "smalti_sharded_kernel"
  elif devices > 1:
    if kernel.handle.collective:
      raise ValueError(
        f"Kernel {kernel.handle.name} reaches other devices, so it must be called in a shard_map "
        "over all the axes of the mesh."
      )
    # XLA replicates the call, which it refuses to do to a side effect. Results keep it alive.
    if has_side_effect and not ctx.avals_out and not in_shard_map:
      return _lower_replicated_effect(ctx, kernel, operands, devices)
    has_side_effect = False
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
  # Before the backend starts, JAX would queue these, and then register handlers ahead of types.
  jax.devices("cpu")
  _runtime.set_max_threads(_default_threads())
  capsules = _runtime.handlers()
  jax.ffi.register_ffi_type(
    "smalti_site", {"type_id": capsules["type_id"], "type_info": capsules["type_info"]}
  )
  for target, execute in _HANDLERS.items():
    stages = {"instantiate": capsules["instantiate"], "execute": capsules[execute]}
    jax.ffi.register_ffi_target(target, stages)


def _lower_replicated_effect(
  ctx: mlir.LoweringRuleContext, kernel: jit.Kernel, operands: Sequence[ir.Value], devices: int
) -> Sequence[Any]:
  """Has every device run a kernel with no results on the whole of its operands."""
  axes: Any = ctx.module_context.axis_context
  mesh = axes.abstract_mesh or jax.sharding.AbstractMesh((devices,), ("devices",))
  call = jax.ffi.ffi_call("smalti_kernel", (), has_side_effect=True)
  run = functools.partial(call, key=kernel.key, devices=np.int64(devices))
  with jax.sharding.use_abstract_mesh(mesh):
    replicated = jax.shard_map(run, in_specs=jax.P(), out_specs=(), check_vma=False)
    return mlir.lower_fun(replicated)(ctx, *operands)


def _spans_processes(devices: int) -> bool:
  return devices > jax.local_device_count("cpu") and jax.process_count("cpu") > 1


def _check_one_process(kernel: jit.Kernel, devices: int) -> None:
  if _spans_processes(devices):
    raise NotImplementedError(
      f"Kernel {kernel.handle.name} reaches other devices, which must all be in one process. Its "
      f"mesh has {devices} devices, and this process has {jax.local_device_count('cpu')}."
    )
