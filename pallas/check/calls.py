"""Finds the kernels that a function calls, by lowering it with a placeholder for each."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params
from jax.interpreters import mlir

from smalti.pallas.check import custom_partitions, intermediates, placeholders, places
from smalti.pallas.chips import Chip
from smalti.pallas.compat import backends, jaxprs, sparsecore
from smalti.pallas.frontend import avals, locations, names, nesting
from smalti.pallas.integration import compiler_options, hook, observers
from smalti.pallas.report.diagnostics import Place

_CALLBACKS = "_callback$|^debug_print$"


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
  """One launch of a kernel, with all that is needed to lower it again by itself."""

  primitive: Any
  params: Mapping[str, Any]
  in_avals: Sequence[avals.Aval]
  out_avals: Sequence[avals.Aval]
  devices: Any  # The abstract mesh of the program's devices, which for one may be empty.
  site: Place
  x64: bool
  # The inputs, then outputs, that never leave the program: XLA chooses the memory they lie in.
  internal: frozenset[int] = frozenset()
  vmem_limit: int | None = None  # In bytes, if the program's `compiler_options` set one.

  @staticmethod
  def of(ctx: Any, params: Mapping[str, Any]) -> "Call":
    """The call that a lowering rule has been given."""
    site = places.of_traceback(source_info_util.current().traceback) or Place()
    devices, x64 = _devices(ctx.module_context.axis_context), jax.enable_x64.value
    call = Call(ctx.primitive, params, ctx.avals_in, ctx.avals_out, devices, site, x64)
    internal = intermediates.by_kernel(observers.program.get()).get(id(call.jaxpr), frozenset())
    return dataclasses.replace(call, internal=internal, vmem_limit=compiler_options.vmem_limit())

  @property
  def jaxpr(self) -> Any:
    return self.params.get("jaxpr") or self.params["jaxprs"][0]

  @property
  def grid_mapping(self) -> Any:
    return self.params.get("grid_mapping")

  @property
  def mesh(self) -> Any:
    """The cores or blocks that it runs on, unless it is a plain `pallas_call`."""
    return self.params.get("mesh") or self.params.get("meshes", [None])[0]

  @property
  def name(self) -> str:
    return names.of_kernel(self.jaxpr, self.params["name"])[0]

  @property
  def place(self) -> Place:
    """Where the kernel is defined, or else where it is called."""
    _, defined = names.of_kernel(self.jaxpr, None)
    return self.site if locations.is_library(defined.file) else Place.of(defined)

  @property
  def platform(self) -> str | None:
    """The platform that it is written for; None if either will do."""
    backend = backends.backend_of(self.params)
    return backend.platform if backend else None

  @property
  def is_per_device(self) -> bool:
    """Whether XLA need not partition it: it has one device, or a `shard_map` over every axis."""
    mesh = self.devices
    return set(mesh.manual_axes) == set(mesh.axis_names) if mesh.manual_axes else mesh.size <= 1

  @property
  def on_sparse_core(self) -> bool:
    """Whether any of its bodies is."""
    kinds = map(sparsecore.kind_of, self.params.get("meshes", ()))
    return any(kind not in (None, sparsecore.CoreKind.TC) for kind in kinds)

  @functools.cached_property
  def identity(self) -> Hashable:
    """Equal for calls of one kernel on the same shapes, however often it was traced."""
    try:
      nesting.admit(self.params)
    except nesting.TooDeep:  # To be printed too.
      return self.name, self.place
    options = [self.params.get(key) for key in ("compiler_params", "input_output_aliases")]
    blocks = getattr(self.grid_mapping, "block_mappings", ())
    windows = [(b.block_shape, b.pipeline_mode, b.index_map_jaxpr) for b in blocks]
    grid = getattr(self.grid_mapping, "grid", ())
    types = self.in_avals, self.out_avals, self.vmem_limit, self.is_per_device
    bodies = self.params.get("meshes", self.mesh), self.params.get("jaxprs", self.jaxpr)
    return self.name, self.place, str((types, grid, windows, options, bodies))

  @contextlib.contextmanager
  def context(self) -> Iterator[None]:
    """What was in force where it was called."""
    axes = [(name, self.devices.shape[name]) for name in self.devices.manual_axes]
    with jax.enable_x64(self.x64), jax.sharding.use_abstract_mesh(self.devices):
      with jaxprs.named_axes(axes):
        yield


def _devices(axis_context: Any) -> Any:
  """JAX has no mesh in force for arguments that are merely sharded, or in `custom_partitioning`."""
  ambient = jax.sharding.get_abstract_mesh()
  if hasattr(axis_context, "mesh"):
    mesh, kinds = axis_context.mesh.abstract_mesh, jax.sharding.AxisType
    if ambient.manual_axes or mesh.empty:
      return ambient
    manual = axis_context.manual_axes
    return mesh.update(
      axis_types=tuple(kinds.Manual if a in manual else kinds.Auto for a in mesh.axis_names)
    )
  if max(1, ambient.size) == axis_context.num_devices:
    return ambient
  return jax.sharding.AbstractMesh((axis_context.num_devices,), ("devices",))


def distinct(found: Iterable[Call]) -> list[Call]:
  """One of each set of like calls: that which leaves XLA the least choice of memory."""
  calls = list(found)
  if len(calls) < 2:  # Printing a large kernel for its identity takes long.
    return calls
  alike = collections.defaultdict(list)
  for call in calls:
    alike[call.identity].append(call)
  return [min(group, key=lambda call: len(call.internal)) for group in alike.values()]


def lowering_platform(chip: Chip) -> str:
  return "tpu" if chip.platform == "tpu" else "cuda"


def find(traced: Any, chip: Chip, found: Callable[[Call], None]) -> None:
  """Reports each kernel as lowering meets it: after dead code is gone and refs are arrays."""

  def kernel(ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    found(Call.of(ctx, params))
    return placeholders.rule(ctx, *operands)

  partitions = custom_partitions.Finder()
  rules: dict[Any, Any] = dict.fromkeys(hook.FRONTENDS, kernel)
  for primitive in {eqn.primitive for eqn in equations(traced.jaxpr)}:
    # A call to the host can only be lowered for a platform that is present.
    if re.search(_CALLBACKS, primitive.name):
      rules[primitive] = placeholders.rule
    elif primitive.name == "custom_partitioning":
      rules[primitive] = partitions.rule
  overrides: Any = tuple(rules.items())
  parameters = mlir.LoweringParameters(override_lowering_rules=overrides)
  platforms = (lowering_platform(chip),)
  lowered = traced.lower(lowering_platforms=platforms, _private_parameters=parameters)
  with compiler_options.of(lowered):
    for program in partitions.programs(lowered):
      find(program, chip, found)


def equations(jaxpr: Any) -> Iterator[Any]:
  """All that stand outside kernels."""
  for eqn in jaxpr.eqns:
    yield eqn
    if eqn.primitive not in hook.FRONTENDS:
      for inner in jaxprs_in_params(eqn.params):
        yield from equations(inner)


def has_kernels(traced: Any) -> bool:
  return any(eqn.primitive in hook.FRONTENDS for eqn in equations(traced.jaxpr))
