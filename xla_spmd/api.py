"""`smalti.partition`: plans a function once for each signature, and calls it on sharded arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import creation, geometry, uneven
from smalti.jaxlib_ext.jaxprs import grids
from smalti.xla_spmd import specs, tracing, transforms
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.lowering import interpreter, program, report
from smalti.xla_spmd.rules.rule import Target
from smalti.xla_spmd.signature import ArrayType, Signature, Static, type_of

T = TypeVar("T")

# How many signatures of one function are remembered.
_CACHE_SIZE = 256


def partition(
  fn: Callable[..., Any], *, mesh: Mesh | AbstractMesh, in_specs: Any, out_specs: Any = None
) -> "Partitioned":
  """Splits `fn`, written for whole arrays, over the devices of `mesh`.

  Args:
    fn: A function of positional arguments that `jax.jit` could trace.
    mesh: The devices. An `AbstractMesh` is enough for `plan` and `lower`.
    in_specs: A pytree prefix of the tuple of arguments, with a `PartitionSpec` for each subtree.
      The specs need not divide the shapes. None means replicated, and static if not an array.
    out_specs: The same for the results. None leaves the choice to the partitioner.

  Returns:
    A function with the results of `fn`: `jax.Array`s where the sharding divides the shape, and
    `UnevenArray`s elsewhere. It also has `plan(*args)` and `lower(*args)`.
  """
  return Partitioned(fn, mesh, in_specs, out_specs)


@dataclasses.dataclass(frozen=True)
class _Executable:
  program: program.Program
  # From the padded arguments to the padded results, both as pytrees.
  jitted: Any
  in_shardings: Sequence[NamedSharding]
  out_shardings: Sequence[NamedSharding]
  out_shapes: Sequence[geometry.Shape]
  out_tree: PyTreeDef


class Partitioned:
  """What `partition` returns. It plans and compiles once for each signature of its arguments."""

  def __init__(
    self,
    fn: Callable[..., Any],
    mesh: geometry.AnyMesh,
    in_specs: Any,
    out_specs: Any,
    poison: bool = False,
    analyze_kernel: grids.Analysis | None = None,
  ):
    if not callable(fn):
      raise TypeError(f"partition needs a function, but got {fn!r}")
    if not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty:
      raise TypeError(f"`mesh` must be a jax.sharding.Mesh or AbstractMesh with axes, not {mesh!r}")
    functools.update_wrapper(self, fn, updated=())
    self._fn = fn
    self._mesh = mesh
    self._auto_mesh = geometry.with_auto_axes(mesh)
    self._in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs
    self._out_specs = out_specs
    self._poison = poison  # For tests: see `interpreter.as_shard_map`.
    self._analyze_kernel = analyze_kernel
    self._specs_of: dict[PyTreeDef, list[Any]] = {}
    self._cache: dict[Any, Any] = {}

  def __call__(self, *args: Any) -> Any:
    signature, arrays = self._flatten(args)
    if jax_internals.is_tracing():
      return self._call_traced(signature, arrays)
    if isinstance(self._mesh, AbstractMesh):
      raise ValueError("an AbstractMesh has no devices to run on; use `plan`, `lower` or a Mesh")
    with jax_internals.ambient_mesh(None):
      run = self._executable(signature)
      placed = map(_place, arrays, run.in_shardings)
      results = run.out_tree.flatten_up_to(run.jitted(*signature.traced_arguments(placed)))
    return run.out_tree.unflatten(map(uneven.wrap, run.out_shapes, run.out_shardings, results))

  def plan(self, *args: Any) -> report.Plan:
    """The collectives and memory of a call. Takes arrays or `ShapeDtypeStruct`s; runs nothing."""
    signature, _ = self._flatten(args)
    with jax_internals.ambient_mesh(None):
      run = self._executable(signature)
    out_specs = run.out_tree.unflatten(sharding.spec for sharding in run.out_shardings)
    code = getattr(inspect.unwrap(self._fn), "__code__", None)
    home = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    return report.describe(run.program, out_specs, home)

  def lower(self, *args: Any) -> jax.stages.Lowered:
    """The program that XLA gets. Uneven arguments and results have their padded shapes in it."""
    signature, _ = self._flatten(args)
    with jax_internals.ambient_mesh(None):
      run = self._executable(signature)
      padded = map(ArrayType.abstract, signature.array_types, run.in_shardings)
      traced = run.jitted.trace(*signature.traced_arguments(padded))
      if isinstance(self._mesh, AbstractMesh):
        return traced.lower(lowering_platforms=(self._platform(),))
      return traced.lower()

  def _platform(self) -> str:
    if isinstance(self._mesh, Mesh):
      return self._mesh.devices.flat[0].platform
    device = self._mesh.abstract_device
    return device.platform if device else jax.devices()[0].client.platform

  def _flatten(self, args: tuple[Any, ...]) -> tuple[Signature, list[Any]]:
    """The signature of the arguments, and the leaves that are not static."""
    leaves, tree = jax.tree.flatten(args)
    if tree not in self._specs_of:
      self._specs_of[tree] = specs.for_leaves(self._in_specs, tree, "in_specs")
    types: list[ArrayType | Static] = []
    arrays = []
    for leaf, spec in zip(leaves, self._specs_of[tree]):
      if spec is None and not hasattr(leaf, "shape"):
        types.append(Static(leaf, type(leaf)))
        continue
      try:
        types.append(type_of(leaf))
      except TypeError as e:
        name = specs.argument_namer(self._fn)(specs.paths(tree)[len(types)])
        raise TypeError(f"{name} is not an array; give it the spec None to make it static") from e
      arrays.append(leaf)
    return Signature(tree, tuple(types)), arrays

  def _remember(
    self, key: Any, make: Callable[[], T], keep: Callable[[T], bool] = lambda _: True
  ) -> T:
    key = (key, jax_internals.trace_context())
    found = self._cache.get(key)
    if found is None:
      found = make()
      if keep(found):
        if len(self._cache) >= _CACHE_SIZE:
          self._cache.pop(next(iter(self._cache)), None)
        self._cache[key] = found
    return found

  def _trace(self, signature: Signature, *, with_constraints: bool) -> tracing.Trace:
    return tracing.trace(
      self._fn,
      signature,
      self._mesh,
      self._in_specs,
      self._out_specs,
      with_constraints=with_constraints,
    )

  def _plan(self, trace: tracing.Trace) -> program.Program:
    return program.make(trace.jaxpr, self._target(), trace.in_specs, trace.out_specs)

  def _target(self) -> Target:
    return Target(self._auto_mesh, self._platform(), self._analyze_kernel)

  def _executable(self, signature: Signature) -> _Executable:
    return self._remember(signature, lambda: self._build(signature))

  def _build(self, signature: Signature) -> _Executable:
    trace = self._trace(signature, with_constraints=False)
    planned = self._plan(trace)
    report.warn_of_replication(planned)
    ins = [NamedSharding(self._mesh, spec) for spec in trace.in_specs]
    outs = [
      NamedSharding(
        self._mesh, spec if spec is not None and specs.is_complete(spec) else planned.spec(node)
      )
      for spec, node in zip(trace.out_specs, planned.outputs)
    ]

    def partitioned(*args: Any) -> Any:
      mapped = interpreter.as_shard_map(planned, self._mesh, ins, outs, self._poison)
      return trace.out_tree.unflatten(mapped(*jax.tree.leaves(args)))

    partitioned.__name__ = getattr(self._fn, "__name__", "partitioned")
    jitted = jax.jit(
      partitioned,
      in_shardings=signature.traced_arguments(ins),
      out_shardings=trace.out_tree.unflatten(outs),
    )
    shapes = [aval.shape for aval in trace.jaxpr.out_avals]
    return _Executable(planned, jitted, ins, outs, shapes, trace.out_tree)

  def _call_traced(self, signature: Signature, arrays: list[Any]) -> Any:
    """A call under a JAX transformation, which `transforms.py` explains."""
    trace = self._remember(
      ("traced", signature),
      lambda: self._trace(signature, with_constraints=True),
      lambda trace: not any(isinstance(c, jax.core.Tracer) for c in trace.jaxpr.consts),
    )

    def call(*arrays: Any) -> list[jax.Array]:
      shapes = (array.shape for array in signature.array_types)
      whole = [uneven.resize(x, shape) if shape else x for x, shape in zip(arrays, shapes)]
      return transforms.call(trace.jaxpr, self._target(), whole)

    stored = [uneven.storage(x) for x in arrays]
    outer = jax.sharding.get_abstract_mesh()
    meshes = [outer, *(jax.typeof(x).sharding.mesh for x in stored)]
    explicit = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
    if explicit is None:
      return trace.out_tree.unflatten(call(*stored))

    # With explicit axes a result's sharding is part of its type, which has to divide its shape.
    planned = self._remember(("types", trace.jaxpr), lambda: self._plan(trace))
    out_specs = [
      specs.dividing(planned.spec(node), aval.shape, self._auto_mesh)
      for node, aval in zip(planned.outputs, trace.jaxpr.out_avals)
    ]
    with jax_internals.ambient_mesh(explicit):
      results = jax.sharding.auto_axes(call, out_sharding=out_specs)(*stored)
    return trace.out_tree.unflatten(results)


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _resharder(mesh: Mesh, source: jax.P, target: jax.P) -> Partitioned:
  return Partitioned(lambda x: x, mesh, source, target)


def _axes(sharding: NamedSharding, rank: int) -> list[tuple[Any, ...]]:
  return [geometry.axis_names(entry) for entry in geometry.entries(sharding.spec, rank)]


def _place(x: Any, sharding: NamedSharding) -> jax.Array:
  """The padded form of `x` under `sharding`."""
  if isinstance(x, jax.ShapeDtypeStruct):
    raise TypeError(f"a call needs arrays, but got {x}; `plan` and `lower` take shapes")
  held = getattr(x, "sharding", None)
  if not isinstance(held, NamedSharding) or held.mesh != sharding.mesh:
    x = creation.device_put(x, sharding)
  elif held.spec != sharding.spec and _axes(held, x.ndim) != _axes(sharding, x.ndim):
    x = _resharder(held.mesh, jax.P(*held.spec[: x.ndim]), sharding.spec)(x)
  return uneven.storage(x)
