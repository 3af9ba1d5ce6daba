"""Every change that Smalti makes to JAX: what it changes, why, and how that is undone.

A row says where a replacement goes. Its user makes the replacement from the original, with
`Patch.apply`. docs/jax.md lists the rows, and a test shows that JAX still goes through each.
"""

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax._src import (
  api_util,
  custom_batching,
  custom_derivatives,
  lib,
  source_info_util,
  xla_bridge,
)
from jax._src.debugger import core as debugger
from jax._src.interpreters import mlir, pxla
from jax._src.pallas import core as pallas_core
from jax._src.state import discharge
from jax._src.state import primitives as state_primitives
from jax._src.state import types as state_types
from jax.experimental import serialize_executable

from smalti.pallas.compat import probe
from smalti.pallas.compat.launches import GRID_CALL, MESH_CALL

_NOTHING: Any = object()


@dataclasses.dataclass(frozen=True)
class Attribute:
  """A place that a replacement goes: here, an attribute of a module, a class or an object."""

  owner: Any
  key: Any

  def original(self) -> Any:
    """What a replacement would wrap. Raises if JAX has moved it."""
    return getattr(self.owner, self.key)

  def held(self) -> Any:
    """What the place itself holds, or `_NOTHING`."""
    return vars(self.owner).get(self.key, _NOTHING)

  def replace(self, replacement: Any) -> None:
    self.restore(replacement)

  def restore(self, held: Any) -> None:
    if held is _NOTHING:
      delattr(self.owner, self.key)
    else:
      setattr(self.owner, self.key, held)


class Descriptor(Attribute):
  """An attribute of a class's instances. Its original is None if the class has no such one."""

  def original(self) -> Any:
    return vars(self.owner).get(self.key)


class Imported(Attribute):
  """An attribute that other modules import by name, perhaps while it is replaced."""

  def restore(self, held: Any) -> None:
    for module in modules_holding(self.key, self.held()):
      setattr(module, self.key, held)

  def replace(self, replacement: Any) -> None:
    setattr(self.owner, self.key, replacement)


class Entry(Attribute):
  """An entry of one of JAX's tables."""

  def original(self) -> Any:
    return self.owner[self.key]

  def held(self) -> Any:
    return self.owner.get(self.key, _NOTHING)

  def restore(self, held: Any) -> None:
    if held is _NOTHING:
      del self.owner[self.key]
    else:
      self.owner[self.key] = held


class Lowering(Entry):
  """A primitive's lowering rule in a table of them, which goes before its portable rule."""

  def _entry(self) -> Any:
    return self.owner.get(self.key) or mlir._lowerings[self.key]

  def original(self) -> Any:
    return self._entry().rule

  def replace(self, replacement: Any) -> None:
    self.restore(dataclasses.replace(self._entry(), rule=replacement))


def modules_holding(name: str, value: Any) -> Iterator[types.ModuleType]:
  for module in list(sys.modules.values()):
    # The exact type, because reading from a lazy module would load it.
    if type(module) is types.ModuleType and vars(module).get(name, _NOTHING) is value:
      yield module


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
  target: str
  reason: str
  places: Callable[[], Iterable[Attribute]]
  after_undoing: Callable[[], None] = lambda: None
  _undo: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

  def apply(self, wrap: Callable[[Attribute, Any], Any]) -> None:
    """Puts `wrap(place, original)` in each place. One that `wrap` returns as it is stays."""
    for place in self.places():
      original, before = place.original(), place.held()
      if (replacement := wrap(place, original)) is not original:
        place.replace(replacement)
        self._undo.callback(_put_back, place, place.held(), before)

  def wrap(self, wrapper: Callable[..., Any]) -> None:
    """Has each function that this patches call `wrapper(original, ...)` instead."""
    self.apply(lambda _, original: functools.partial(wrapper, original))

  def undo(self) -> None:
    self._undo.close()
    self.after_undoing()


def _put_back(place: Attribute, ours: Any, before: Any) -> None:
  # If another library has wrapped ours since, both stay. Ours does nothing while Smalti is off.
  if place.held() is ours:
    place.restore(before)


def _forget_backends() -> None:
  for cached in xla_bridge.get_backend, xla_bridge.local_devices, xla_bridge.process_count:
    cached.cache_clear()  # type: ignore[attr-defined]


_LAUNCHES = GRID_CALL, MESH_CALL
_ON_CPU = mlir._platform_specific_lowerings["cpu"]
_ANSWERS = {
  jax.Device: """platform device_kind num_cores core_count coords core_on_chip compute_capability
    shared_memory_per_block_optin memory_stats""",
  # Inside `shard_map` or `set_mesh`, Pallas asks the mesh's abstract device instead.
  jax.sharding.AbstractDevice: "platform device_kind num_cores",
  lib.xla_client.Client: "platform",
}

# While Smalti is on.

KERNEL_LOWERING = Patch(
  "The CPU's lowering rules of `pallas_call` and `mpmd_map`",
  "They compile the kernel.",
  lambda: [Lowering(_ON_CPU, primitive) for primitive in _LAUNCHES],
)
ACCELERATOR_LOWERING = Patch(
  "Their rules for other platforms",
  "Under the sanitizer, a kernel must not run unchecked on a real accelerator.",
  lambda: [Lowering(mlir._lowerings, primitive) for primitive in _LAUNCHES],
)
KERNEL_EFFECTS = Patch(
  "Their abstract evaluation",
  "Calls that fall back to an interpreter with global state must not overlap.",
  lambda: [Attribute(primitive, "abstract_eval") for primitive in _LAUNCHES],
)
EAGER_KERNEL = Patch(
  "Their evaluation outside `jit`",
  "`jax_debug_nans` would recurse without end, and now names the kernel.",
  lambda: [Attribute(primitive, "impl") for primitive in _LAUNCHES],
)
EAGER_CUSTOM_VMAP = Patch(
  "The evaluation of `custom_vmap` outside `jit`",
  "It switches `jax_debug_nans` off, and every `plgpu.kernel` is inside one.",
  lambda: [Attribute(custom_batching.custom_vmap_p, "impl")],
)
NAN_SEARCH = Patch(
  "`maybe_recursive_nan_check`",
  "JAX's search for an invalid value stops at a loop or a `shard_map`, and goes on in its kernels.",
  lambda: [Attribute(api_util, "maybe_recursive_nan_check")],
)
DEBUGGER_FRAMES = Patch(
  "`DebuggerFrame.from_frameinfo`",
  "A breakpoint in a kernel would capture the tracers of the frames around it, which JAX refuses.",
  lambda: [Attribute(debugger.DebuggerFrame, "from_frameinfo")],
)
KERNEL_DISCHARGE = Patch(
  "The discharge rule of `mpmd_map`",
  "A ref that a kernel changes without telling JAX must reach the next kernel, as on a chip.",
  lambda: [Entry(discharge._discharge_rules, MESH_CALL)],
)
INTERPRETER_EFFECTS = Patch(
  "`get_interpret_effects`",
  "A compiled kernel needs no token, through which its error would fail every later call.",
  lambda: [Attribute(pallas_core, "get_interpret_effects")],
)
MODULE_LOWERING = Patch(
  "`lower_jaxpr_to_module`",
  "A lowering rule sees one call, and neither the module's platforms nor the finished module.",
  lambda: [Attribute(mlir, "lower_jaxpr_to_module")],
)
PROGRAM_LOWERING = Patch(
  "`lower_sharding_computation`",
  "A lowering rule does not see the `compiler_options` of its `jit`, which set the limit of VMEM.",
  lambda: [Attribute(pxla, "lower_sharding_computation")],
)
PROGRAM_COMPILATION = Patch(
  "`UnloadedMeshExecutable.from_hlo`",
  "The CPU's compiler would refuse a TPU's `compiler_options`.",
  lambda: [Attribute(pxla.UnloadedMeshExecutable, "from_hlo")],
)
EXECUTABLE_LOADING = Patch(
  "The unpickler of `serialize_executable`",
  "XLA must know the runtime's targets before it loads a program that calls them.",
  lambda: [Attribute(serialize_executable._JaxPjrtUnpickler, "persistent_load")],
)
UNCACHED_PRIMITIVES = Patch(
  "The set of primitives that are lowered without a cache",
  "Only there does the rule of `pallas_call` see that an operand is a broadcast.",
  lambda: [Attribute(mlir, "_uncacheable_primitives")],
)
PIN_LOWERING = Patch(
  "The CPU's lowering rules of `pin` and `unpin`",
  "XLA cannot pin a buffer on a CPU, so it stays a plain array.",
  lambda: [Lowering(_ON_CPU, p) for p in (state_primitives.pin_p, state_primitives.unpin_p)],
)
PINNED_TYPE = Patch(
  "The MLIR type of a pinned buffer",
  "It is that of a plain array, for the same reason.",
  lambda: [Entry(mlir.ir_type_handlers, state_types.AbstractLinVal)],
)
NEW_JAXPR = Patch(
  "`reset_name_stack`, which starts each jaxpr",
  "A kernel that is first traced inside a transformation would have one line on every equation.",
  lambda: [Attribute(source_info_util, "reset_name_stack")],
)
BACKWARD_RULE = Patch(
  "`_flatten_bwd`, which prepares a `custom_vjp`'s backward rule",
  "The call of a kernel there would have the forward call's line.",
  lambda: [Attribute(custom_derivatives, "_flatten_bwd")],
)
PRODUCT_LOWERING = Patch(
  "The CPU's lowering rules of `dot_general` and `conv_general_dilated`",
  "Under `strict`, they round their operands as the chip does.",
  lambda: [Lowering(_ON_CPU, p) for p in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)],
)
RESULT_TYPES = Patch(
  "`Traced.out_info`",
  "`smalti check` sees there the kernels of a script that only calls `eval_shape`.",
  lambda: [Attribute(jax.stages.Traced, "out_info")],
)

# From the first call that asks an interpreter to detect races.

TPU_RACES = Patch(
  "The TPU interpreter's `races`",
  "Test suites read `races_found` there.",
  lambda: [
    Attribute(probe.require("jax._src.pallas.mosaic.interpret.interpret_pallas_call"), "races")
  ],
)
GPU_RACES = Patch(
  "The GPU interpreter's `_races`",
  "Test suites read `races_found` there too.",
  lambda: [
    Attribute(probe.require("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks"), "_races")
  ],
)

# While there is a virtual chip.

DEVICE_ANSWERS = Patch(
  "`platform`, `device_kind` and their kin, of devices and backends",
  "Libraries choose their kernels by them.",
  lambda: [Descriptor(cls, name) for cls, names in _ANSWERS.items() for name in names.split()],
)
BACKEND_NAMES = Patch(
  "`canonicalize_platform`",
  'It makes `jax.devices("tpu")` and its kin find the CPU.',
  lambda: [Attribute(xla_bridge, "canonicalize_platform")],
  after_undoing=_forget_backends,
)
DEVICE_LIST = Patch(
  "`Client.devices`",
  '`jax.devices("cpu")` gives the host, and not the chip.',
  lambda: [Attribute(lib.xla_client.Client, "devices")],
)
LOCAL_DEVICES = Patch(
  "`jax.local_devices`",
  "The same holds for it, and JAX caches its answers.",
  lambda: [Imported(jax, "local_devices")],
)
DEFAULT_DEVICE = Patch(
  "`get_default_device`",
  '`jax.default_device("cpu")` means the host too.',
  lambda: [Attribute(pxla, "get_default_device")],
)
CUDA_VERSIONS = Patch(
  "`cuda_versions`, where there is no CUDA",
  "Kernels that JAX ships ask it for the runtime's version.",
  lambda: [Imported(module, "cuda_versions") for module in modules_holding("cuda_versions", None)],
)

OF_A_CHIP = DEVICE_ANSWERS, BACKEND_NAMES, DEVICE_LIST, LOCAL_DEVICES, DEFAULT_DEVICE, CUDA_VERSIONS
TABLE = {name: row for name, row in list(globals().items()) if isinstance(row, Patch)}
OF_THE_HOOKS = tuple(row for row in TABLE.values() if row not in OF_A_CHIP)


def undo(patches: Iterable[Patch]) -> None:
  for patch in patches:
    patch.undo()
