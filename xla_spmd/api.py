"""`smalti.partition`: traces a function, plans it, and runs the plan on sharded arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import creation, geometry, uneven
from smalti.jaxlib_ext.arrays.uneven import UnevenArray
from smalti.xla_spmd import jax_internals, program, replay, report, specs, transforms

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
  if not callable(fn):
    raise TypeError(f"partition needs a function, but got {fn!r}")
  if not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty:
    raise TypeError(f"`mesh` must be a jax.sharding.Mesh or AbstractMesh with axes, not {mesh!r}")
  return Partitioned(fn, mesh, in_specs, out_specs)


@dataclasses.dataclass(frozen=True)
class _Static:
  """An argument that is not traced. `kind` tells 1 from 1.0 and True."""

  value: Any
  kind: type


# For each leaf of the arguments: its shape, dtype and weak type, if it is traced.
type _Types = tuple[tuple[geometry.Shape, Any, bool] | _Static, ...]


@dataclasses.dataclass(frozen=True)
class _Trace:
  jaxpr: Jaxpr
  in_specs: Sequence[jax.P]
  out_specs: Sequence[jax.P | None]
  out_tree: PyTreeDef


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
  ):
    functools.update_wrapper(self, fn, updated=())
    self._fn = fn
    self._mesh = mesh
    self._auto_mesh = geometry.with_auto_axes(mesh)
    self._in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs
    self._out_specs = out_specs
    self._poison = poison  # For tests: see `replay.as_shard_map`.
    self._specs_of: dict[PyTreeDef, list[Any]] = {}
    self._cache: dict[Any, Any] = {}

  def __call__(self, *args: Any) -> Any:
    tree, types, arrays = self._flatten(args)
    if jax_internals.is_tracing():
      return self._call_traced(tree, types, arrays)
    if isinstance(self._mesh, AbstractMesh):
      raise ValueError("an AbstractMesh has no devices to run on; use `plan`, `lower` or a Mesh")
    with jax_internals.ambient_mesh(None):
      run = self._executable(tree, types)
      placed = map(_place, arrays, run.in_shardings)
      results = run.out_tree.flatten_up_to(run.jitted(*_unflatten(tree, types, placed)))
    return run.out_tree.unflatten(map(uneven.wrap, run.out_shapes, run.out_shardings, results))

  def plan(self, *args: Any) -> report.Plan:
    """The collectives and memory of a call. Takes arrays or `ShapeDtypeStruct`s; runs nothing."""
    with jax_internals.ambient_mesh(None):
      run = self._executable(*self._flatten(args)[:2])
    out_specs = run.out_tree.unflatten(sharding.spec for sharding in run.out_shardings)
    code = getattr(inspect.unwrap(self._fn), "__code__", None)
    home = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    return report.describe(run.program, out_specs, home)

  def lower(self, *args: Any) -> jax.stages.Lowered:
    """The program that XLA gets. Uneven arguments and results have their padded shapes in it."""
    tree, types, _ = self._flatten(args)
    with jax_internals.ambient_mesh(None):
      run = self._executable(tree, types)
      padded = [
        jax.ShapeDtypeStruct(geometry.padded_shape(t[0], s), t[1], sharding=s, weak_type=t[2])
        for t, s in zip(_traced(types), run.in_shardings)
      ]
      traced = run.jitted.trace(*_unflatten(tree, types, padded))
      if isinstance(self._mesh, AbstractMesh):
        return traced.lower(lowering_platforms=(self._platform(),))
      return traced.lower()

  def _platform(self) -> str:
    if isinstance(self._mesh, Mesh):
      return self._mesh.devices.flat[0].platform
    device = self._mesh.abstract_device
    return device.platform if device else jax.devices()[0].client.platform

  def _flatten(self, args: tuple[Any, ...]) -> tuple[PyTreeDef, _Types, list[Any]]:
    leaves, tree = jax.tree.flatten(args)
    if tree not in self._specs_of:
      self._specs_of[tree] = specs.for_leaves(self._in_specs, tree, "in_specs")
    types: list[Any] = []
    arrays = []
    for leaf, spec in zip(leaves, self._specs_of[tree]):
      if spec is None and not hasattr(leaf, "shape"):
        types.append(_Static(leaf, type(leaf)))
        continue
      try:
        types.append(_type_of(leaf))
      except TypeError as e:
        name = specs.argument_namer(self._fn)(specs.paths(tree)[len(types)])
        raise TypeError(f"{name} is not an array; give it the spec None to make it static") from e
      arrays.append(leaf)
    return tree, tuple(types), arrays

  def _remember[T](self, key: Any, make: Callable[[], T], keep: Callable[[T], bool]) -> T:
    key = (key, jax_internals.trace_context())
    found = self._cache.get(key)
    if found is None:
      found = make()
      if keep(found):
        if len(self._cache) >= _CACHE_SIZE:
          self._cache.pop(next(iter(self._cache)), None)
        self._cache[key] = found
    return found

  def _trace(self, tree: PyTreeDef, types: _Types, with_constraints: bool) -> _Trace:
    name = specs.argument_namer(self._fn)
    in_specs = []
    for path, kind, spec in zip(specs.paths(tree), types, self._specs_of[tree]):
      if not isinstance(kind, _Static):
        specs.check(spec, kind[0], self._mesh, "in_specs", name(path))
        in_specs.append(jax.P() if spec is None else spec)
    out_specs: list[jax.P | None] = []
    out_trees = []

    def constrain(x: Any, spec: jax.P | None) -> Any:
      if not with_constraints:
        return x
      spec = jax.P(*[jax.P.UNCONSTRAINED] * np.ndim(x)) if spec is None else spec
      return jax.lax.with_sharding_constraint(x, NamedSharding(self._auto_mesh, spec))

    def flat(*arrays: Any) -> list[Any]:
      given = map(constrain, arrays, in_specs)
      leaves = [t.value if isinstance(t, _Static) else next(given) for t in types]
      results, out_tree = jax.tree.flatten(self._fn(*tree.unflatten(leaves)))
      out_trees.append(out_tree)
      out_specs[:] = specs.for_leaves(self._out_specs, out_tree, "out_specs")
      for path, y, spec in zip(specs.paths(out_tree), results, out_specs):
        specs.check(spec, np.shape(y), self._mesh, "out_specs", specs.result_name(path))
      return list(map(constrain, results, out_specs))

    def trace_under(mesh: AbstractMesh) -> _Trace:
      """Under a mesh, `with_sharding_constraint` takes a bare PartitionSpec."""
      avals = []
      for (shape, dtype, weak), spec in zip(_traced(types), in_specs):
        typed = NamedSharding(mesh, self._dividing(spec, shape))
        avals.append(jax.ShapeDtypeStruct(shape, dtype, sharding=typed, weak_type=weak))
      with jax_internals.ambient_mesh(mesh):
        jaxpr = jax.make_jaxpr(lambda *arrays: flat(*arrays))(*avals)
      return _Trace(jaxpr, in_specs, out_specs, out_trees[-1])

    try:
      return trace_under(self._auto_mesh.abstract_mesh)
    except ValueError as error:
      if with_constraints or self._mesh == self._auto_mesh:
        raise
      # The function may be written for explicit axes: with `reshard`, or a `shard_map` over them.
      try:
        return trace_under(self._mesh.abstract_mesh)
      except Exception:
        raise error from None

  def _plan(self, trace: _Trace) -> program.Program:
    mesh = self._auto_mesh.abstract_mesh
    return program.make(trace.jaxpr, mesh, trace.in_specs, trace.out_specs, self._platform())

  def _executable(self, tree: PyTreeDef, types: _Types) -> _Executable:
    return self._remember((tree, types), lambda: self._build(tree, types), lambda _: True)

  def _build(self, tree: PyTreeDef, types: _Types) -> _Executable:
    trace = self._trace(tree, types, with_constraints=False)
    planned = self._plan(trace)
    transforms.warn_of_replication(planned)
    ins = [NamedSharding(self._mesh, spec) for spec in trace.in_specs]
    outs = [
      NamedSharding(
        self._mesh, spec if spec is not None and _is_complete(spec) else planned.spec(node)
      )
      for spec, node in zip(trace.out_specs, planned.outputs)
    ]

    def partitioned(*args: Any) -> Any:
      mapped = replay.as_shard_map(planned, self._mesh, ins, outs, self._poison)
      return trace.out_tree.unflatten(mapped(*jax.tree.leaves(args)))

    partitioned.__name__ = getattr(self._fn, "__name__", "partitioned")
    jitted = jax.jit(
      partitioned,
      in_shardings=_unflatten(tree, types, ins),
      out_shardings=trace.out_tree.unflatten(outs),
    )
    shapes = [aval.shape for aval in trace.jaxpr.out_avals]
    return _Executable(planned, jitted, ins, outs, shapes, trace.out_tree)

  def _call_traced(self, tree: PyTreeDef, types: _Types, arrays: list[Any]) -> Any:
    trace = self._remember(
      ("traced", tree, types),
      lambda: self._trace(tree, types, with_constraints=True),
      lambda trace: not any(isinstance(c, jax.core.Tracer) for c in trace.jaxpr.consts),
    )

    def call(*arrays: Any) -> list[jax.Array]:
      whole = [uneven.resize(x, t[0]) if np.ndim(x) else x for x, t in zip(arrays, _traced(types))]
      return transforms.call(trace.jaxpr, self._auto_mesh, whole)

    stored = [uneven.storage(x) for x in arrays]
    outer = jax.sharding.get_abstract_mesh()
    meshes = [outer, *(jax.typeof(x).sharding.mesh for x in stored)]
    explicit = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
    if explicit is None:
      return trace.out_tree.unflatten(call(*stored))

    # With explicit axes a result's sharding is part of its type, which has to divide its shape.
    planned = self._remember(("types", trace.jaxpr), lambda: self._plan(trace), lambda _: True)
    out_specs = [
      self._dividing(planned.spec(node), aval.shape)
      for node, aval in zip(planned.outputs, trace.jaxpr.out_avals)
    ]
    with jax_internals.ambient_mesh(explicit):
      results = jax.sharding.auto_axes(call, out_sharding=out_specs)(*stored)
    return trace.out_tree.unflatten(results)

  def _dividing(self, spec: jax.P, shape: geometry.Shape) -> jax.P:
    padded = geometry.padded_shape(shape, NamedSharding(self._auto_mesh, spec))
    return jax.P(*(entry if n == m else None for entry, n, m in zip(spec, shape, padded)))


def _type_of(leaf: Any) -> tuple[geometry.Shape, Any, bool]:
  if isinstance(leaf, jax.Array | UnevenArray):
    return leaf.shape, leaf.dtype, getattr(uneven.storage(leaf), "weak_type", False)
  if isinstance(leaf, jax.ShapeDtypeStruct):
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return leaf.shape, dtype, leaf.weak_type
  aval = jax.typeof(leaf)
  return aval.shape, aval.dtype, aval.weak_type


def _traced(types: _Types) -> list[tuple[geometry.Shape, Any, bool]]:
  return [t for t in types if not isinstance(t, _Static)]


def _unflatten(tree: PyTreeDef, types: _Types, arrays: Any) -> tuple[Any, ...]:
  """The arguments, with None in place of static ones."""
  given = iter(arrays)
  return tree.unflatten([None if isinstance(t, _Static) else next(given) for t in types])


def _is_complete(spec: jax.P) -> bool:
  return all(entry is not jax.P.UNCONSTRAINED for entry in spec)


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _resharder(mesh: Mesh, source: jax.P, target: jax.P) -> Partitioned:
  return Partitioned(lambda x: x, mesh, source, target)


def _axes(sharding: NamedSharding, rank: int) -> list[tuple[Any, ...]]:
  return [geometry.axis_names(entry) for entry in (*sharding.spec, *[None] * rank)[:rank]]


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
