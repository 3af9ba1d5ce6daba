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

from smalti.jaxlib_ext import host, interrupts, jit
from smalti.jaxlib_ext.runtime import _runtime
from smalti.jaxlib_ext.system import cores

# The targets that a kernel's call may have. Under any of them, the attribute `smalti` marks it.
OWN, MOSAIC_TPU, MOSAIC_GPU = "smalti_kernel", "tpu_custom_call", "mosaic_gpu_v2"
TRITON = "__gpu$xla.gpu.triton"
TARGETS = OWN, MOSAIC_TPU, MOSAIC_GPU, TRITON

_WORD = jax.core.ShapedArray((), np.dtype(np.uint32))

_registration_lock = threading.Lock()


def lower(
  ctx: mlir.LoweringRuleContext,
  kernel: jit.Kernel,
  operands: Sequence[ir.Value],
  *,
  aliases: Mapping[int, int] | None = None,
  has_side_effect: bool = False,
  callbacks: host.Table | None = None,
  fills: Mapping[int, bytes] | None = None,
  target: str = OWN,
  metadata: str | None = None,
) -> Sequence[Any]:
  """Calls `kernel` from a lowering rule, on row-major `ctx.avals_in` and `ctx.avals_out`.

  Args:
    ctx: the rule's context.
    kernel: what to run. The lowering keeps it loaded, and so does each executable made from it.
    operands: one for each of `ctx.avals_in`.
    aliases: from an operand's index to that of the result that shares its buffer.
    has_side_effect: whether XLA must neither drop the call nor merge it with one like it. A
      collective kernel always has one, since it may write to other devices.
    callbacks: if the kernel prints or calls Python. `jax.effects_barrier` then waits for the call.
    fills: from a result's index to the bytes of the element that it is to start full of.
    target: one of `TARGETS`, which all run alike.
    metadata: JSON for those who read the module.

  On several devices, the finished module must go through `lockstep.rewrite.run`.
  """
  register()
  ctx.module_context.add_keepalive(kernel)
  axes: Any = ctx.module_context.axis_context
  devices = device_count(axes)
  manual = getattr(axes, "manual_axes", ())
  kind = "kernel" if devices == 1 else "sharded_kernel"
  if devices > 1 and kernel.handle.collective:
    if not manual or manual != set(axes.mesh.axis_names):
      raise ValueError(
        f"Kernel {kernel.handle.name} reaches other devices, so it must be called in a shard_map "
        "over all the axes of the mesh."
      )
    if devices > jax.local_device_count("cpu") and jax.process_count("cpu") > 1:
      raise _in_several_processes(kernel, devices, jax.local_device_count("cpu"))
    kind, has_side_effect = "collective_kernel", True
    operands = [*operands, stablehlo.partition_id()]
    ctx = ctx.replace(avals_in=[*ctx.avals_in, _WORD])
  labels: dict[str, ir.Attribute] = {"kernel_name": ir.StringAttr.get(kernel.handle.name)}
  if metadata:
    entries: dict[str, ir.Attribute] = {"kernel_metadata": ir.StringAttr.get(metadata)}
    labels["mhlo.frontend_attributes"] = ir.DictAttr.get(entries)
  if target == MOSAIC_TPU:
    # For its cache's key, JAX parses the Mosaic module out of each call whose target equals this
    # string, and there is none. With a type the string reads the same, and is not equal.
    labels["call_target_name"] = ir.StringAttr.get_typed(ir.IntegerType.get_signless(8), target)
  rule = jax.ffi.ffi_lowering(
    target,
    operand_output_aliases=dict(aliases or {}),
    has_side_effect=has_side_effect,
    extra_attributes=labels,
  )
  attributes: dict[str, Any] = {"smalti": kind, "name": kernel.handle.name, "key": kernel.key}
  attributes["devices"] = np.int64(devices)
  if fills:
    words = {i: np.frombuffer(each * (8 // len(each)), np.int64)[0] for i, each in fills.items()}
    attributes["fills"] = ir.DenseI64ArrayAttr.get([int(n) for pair in words.items() for n in pair])
  if manual:
    attributes["per_device"] = True
  if callbacks:
    ctx.module_context.add_host_callback(callbacks)  # The executable keeps it from here on.
    attributes["callbacks"] = np.int64(callbacks.id)
  return rule(ctx, *operands, **attributes)


def device_count(axis_context: Any) -> int:
  """How many devices run the module that is being lowered."""
  return axis_context.mesh.size if hasattr(axis_context, "mesh") else axis_context.num_devices


def set_max_threads(threads: int | None) -> None:
  """Caps the threads of each later call; None restores SMALTI_THREADS, or one for each core."""
  register()
  _runtime.set_max_threads(_default_threads() if threads is None else threads)


def _default_threads() -> int:
  setting = os.environ.get("SMALTI_THREADS")
  if not setting:
    # XLA's pool has a thread for each device, even where there are fewer cores.
    return cores.usable()
  if not setting.isdecimal() or not 0 < int(setting) < 2**31:
    raise ValueError(f"SMALTI_THREADS must be a positive integer, not {setting!r}.")
  return int(setting)


def register() -> None:
  """Makes the runtime's targets known to XLA."""
  with _registration_lock:
    _register()


@functools.cache
def _register() -> None:
  # Before the backend starts, JAX would queue these, and then register handlers ahead of types.
  jax.devices("cpu")
  _runtime.set_max_threads(_default_threads())
  capsules = _runtime.handlers()
  jax.ffi.register_ffi_type(
    "smalti_site", {"type_id": capsules["type_id"], "type_info": capsules["type_info"]}
  )
  executors = capsules["execute"] | dict.fromkeys(TARGETS, capsules["execute"][OWN])
  for target, execute in executors.items():
    jax.ffi.register_ffi_target(
      target, {"instantiate": capsules["instantiate"], "execute": execute}
    )
  interrupts.install()
  host.install()


def may_span_processes(kept: Sequence[Any]) -> bool:
  """For a module on several devices, with the keepalives `kept`. JAX lowers it for any devices."""
  return jax.process_count("cpu") > 1 and not _collective_kernels(kept)


def check_devices(kept: Sequence[Any], devices: Sequence[Any]) -> None:
  """Makes sure of what `may_span_processes` assumed, once the module's devices are known."""
  for kernel in _collective_kernels(kept):
    here = sum(device.process_index == jax.process_index("cpu") for device in devices)
    if 0 < here < len(devices):
      raise _in_several_processes(kernel, len(devices), here)


def _collective_kernels(kept: Sequence[Any]) -> list[jit.Kernel]:
  return [x for x in kept if isinstance(x, jit.Kernel) and x.handle.collective]


def _in_several_processes(kernel: jit.Kernel, devices: int, here: int) -> NotImplementedError:
  return NotImplementedError(
    f"Kernel {kernel.handle.name} reaches other devices, which must all be in one process. Its "
    f"mesh has {devices} devices, and this process has {here}."
  )
