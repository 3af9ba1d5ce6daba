"""A partitioned function: it plans once for each signature, and is called on sharded arrays."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import creation, geometry, uneven
from smalti.jaxlib_ext.jaxprs import grids
from smalti.xla_spmd import (
  arguments,
  executable,
  flax_nnx,
  placement,
  specs,
  tracing,
  transforms,
  uneven_arrays,
)
from smalti.xla_spmd.executable import Executable
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.lowering import program, report
from smalti.xla_spmd.rules.rule import Target
from smalti.xla_spmd.signature import Signature, Static

T = TypeVar("T")

# How many signatures of one function are remembered.
_CACHE_SIZE = 256

# What a call with no mesh is planned for.
_ONE_DEVICE = AbstractMesh((1,), ("devices",))


@dataclasses.dataclass(frozen=True)
class _Dispatch:
  """All that a call must do whose arguments have some types and shardings, found ahead of it."""

  run: Executable
  has_static: bool
  # Among the executable's operands and results.
  refs: Sequence[int]
  to_unwrap: Sequence[int]
  to_move: Sequence[int]
  to_wrap: Sequence[int]


class Partitioned:
  """What `smalti.partition` returns, which documents the parameters but for the last two.

  Args:
    analyze_kernel: Proves which steps of a kernel are independent. Without it, none is split.
    poison: For tests: see `interpreter.as_shard_map`.
  """

  def __init__(
    self,
    fn: Callable[..., Any],
    mesh: geometry.AnyMesh | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    *,
    static_argnums: arguments.Numbers = (),
    static_argnames: arguments.Names = (),
    donate_argnums: arguments.Numbers = (),
    donate_argnames: arguments.Names = (),
    analyze_kernel: grids.Analysis | None = None,
    poison: bool = False,
  ):
    if not callable(fn):
      raise TypeError(f"partition needs a function, but got {fn!r}")
    if mesh is not None and (not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty):
      raise TypeError(f"`mesh` must be a jax.sharding.Mesh or AbstractMesh with axes, not {mesh!r}")
    functools.update_wrapper(self, fn, updated=())
    self._fn = fn
    self._mesh = mesh
    self._out_specs = out_specs
    self._reader = arguments.Reader(
      fn,
      in_specs,
      arguments.Selection.of(fn, static_argnums, static_argnames, "static"),
      arguments.Selection.of(fn, donate_argnums, donate_argnames, "donate"),
    )
    self._analyze_kernel = analyze_kernel
    self._poison = poison
    self._cache: dict[Any, Any] = {}

  def __get__(self, owner: Any, _: Any = None) -> Any:
    """Lets it decorate a method."""
    return self if owner is None else types.MethodType(self, owner)

  def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
    leaves, tree = self._reader.flatten(args, kwargs)
    if jax_internals.is_tracing():
      results, updates = self._call_traced(leaves, tree, (args, kwargs))
    else:
      key = self._reader.fingerprint(leaves, tree), jax_internals.current_mesh()
      dispatch = self._remember(key, lambda: self._dispatch(leaves, tree))
      if dispatch.run.trace.updated:
        flax_nnx.refuse_shared((args, kwargs), dispatch.run.trace.updated)
      with jax_internals.ambient_mesh(None):
        results, updates = _call(dispatch, _arrays(leaves) if dispatch.has_static else leaves)
    if updates:
      flax_nnx.write_back((args, kwargs), updates)
    return results

  def plan(self, /, *args: Any, **kwargs: Any) -> report.Plan:
    """The collectives and memory of a call. Takes arrays or `ShapeDtypeStruct`s; runs nothing."""
    _, run = self._executable(*self._reader.flatten(args, kwargs))
    found = [sharding.spec if sharding else jax.P() for sharding in run.out_shardings]
    code = getattr(inspect.unwrap(self._fn), "__code__", None)
    home = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    return report.describe(run.program, run.trace.out_tree.unflatten(found)[0], home)

  def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
    """The true shapes of the results, with their dtypes and shardings."""
    _, run = self._executable(*self._reader.flatten(args, kwargs))
    found = map(_shape_struct, run.trace.jaxpr.out_avals, run.out_shardings)
    return run.trace.out_tree.unflatten(found)[0]

  def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
    """The partitioned program. Uneven arguments and results have their padded shapes in it."""
    leaves, tree = self._reader.flatten(args, kwargs)
    signature, run = self._executable(leaves, tree)
    count = len(signature.array_types)
    with jax_internals.ambient_mesh(None):
      operands = [
        array.abstract(sharding) if sharding and array.ref is None else _moved(x, sharding)
        for x, array, sharding in zip(
          [*_arrays(leaves), *run.closed_over], run.in_types, run.in_shardings
        )
      ]

      def dynamic(flat: Sequence[Any]) -> Any:
        """`(args, kwargs)` without the static arguments, as a compiled function takes them."""
        positional, keywords = signature.arguments(flat, static=False)
        is_static = functools.partial(self._reader.static.has, count=len(args))
        positional = tuple(x for n, x in enumerate(positional) if not is_static(n))
        return positional, {name: x for name, x in keywords.items() if not is_static(name)}

      def shaped(results: Sequence[Any]) -> Any:
        whole = run.trace.out_tree.unflatten(results)
        return whole if run.trace.updated else whole[0]

      def partitioned(*args: Any, **kwargs: Any) -> Any:
        return shaped(run.function(*jax.tree.leaves((args, kwargs)), *operands[count:]))

      partitioned.__name__ = run.function.__name__
      positional, keywords = dynamic([array.donated for array in signature.array_types])
      options: dict[str, Any] = {
        "donate_argnums": [n for n, x in enumerate(positional) if any(jax.tree.leaves(x))],
        "donate_argnames": [name for name, x in keywords.items() if any(jax.tree.leaves(x))],
      }
      if signature.mesh is not None:
        options["out_shardings"] = shaped(run.out_shardings)
        if not keywords:  # `jax.jit` takes no keyword beside them.
          options["in_shardings"] = dynamic(run.in_shardings)[0]
      positional, keywords = dynamic(operands)
      return jax.jit(partitioned, **options).trace(*positional, **keywords)

  def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
    """The program that XLA gets, with the shapes of `trace`."""
    mesh = self._executable(*self._reader.flatten(args, kwargs))[0].mesh
    traced = self.trace(*args, **kwargs)
    with jax_internals.ambient_mesh(None):
      if isinstance(mesh, AbstractMesh):
        return traced.lower(lowering_platforms=(_platform(mesh),))
      return traced.lower()

  def _remember(
    self, key: Hashable, make: Callable[[], T], keep: Callable[[T], bool] = lambda _: True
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

  def _signature(self, leaves: Sequence[Any], tree: PyTreeDef) -> Signature:
    return self._reader.signature(leaves, tree, self._mesh or placement.mesh_of_arguments(leaves))

  def _trace(self, signature: Signature, *, with_constraints: bool = False) -> tracing.Trace:
    return self._remember(
      ("trace", signature, with_constraints),
      lambda: tracing.trace(
        self._fn, signature, self._out_specs, with_constraints=with_constraints
      ),
      lambda trace: not any(isinstance(c, jax.core.Tracer) for c in trace.jaxpr.consts),
    )

  def _target(self, mesh: geometry.AnyMesh) -> Target:
    return Target(geometry.with_auto_axes(mesh), _platform(mesh), self._analyze_kernel)

  def _executable(self, leaves: Sequence[Any], tree: PyTreeDef) -> tuple[Signature, Executable]:
    signature = self._signature(leaves, tree)
    with jax_internals.ambient_mesh(None):
      if signature.mesh is None:
        signature = signature._replace(mesh=placement.mesh_in(self._trace(signature).jaxpr))
      name = getattr(self._fn, "__name__", "partitioned")
      target = self._target(signature.mesh or _ONE_DEVICE)
      return signature, self._remember(
        signature,
        lambda: executable.build(name, signature, self._trace(signature), target, self._poison),
      )

  def _dispatch(self, leaves: Sequence[Any], tree: PyTreeDef) -> _Dispatch:
    for x in leaves:
      if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(f"a call needs arrays, but got {x}; `plan` and `lower` take shapes")
    signature, run = self._executable(leaves, tree)
    if isinstance(signature.mesh, AbstractMesh):
      raise ValueError("an AbstractMesh has no devices to run on; use `plan`, `lower` or a Mesh")
    operands = [*_arrays(leaves), *run.closed_over]
    return _Dispatch(
      run,
      has_static=len(signature.array_types) < len(leaves),
      refs=[n for n, array in enumerate(run.in_types) if array.ref is not None],
      to_unwrap=[n for n, x in enumerate(operands) if isinstance(x, uneven.UnevenArray)],
      to_move=[n for n, x in enumerate(operands) if _must_move(x, run.in_shardings[n])],
      to_wrap=[
        n
        for n, (shape, sharding) in enumerate(zip(run.out_shapes, run.out_shardings))
        if sharding and geometry.padded_shape(shape, sharding) != shape
      ],
    )

  def _call_traced(self, leaves: Sequence[Any], tree: PyTreeDef, given: Any) -> Any:
    """A call under a JAX transformation, which `transforms.py` explains."""
    signature = self._signature(leaves, tree)
    tracers = [t for t, x in zip(signature.leaves, leaves) if isinstance(x, jax.core.Tracer)]
    mesh = signature.mesh
    stored = [uneven.storage(x) for x in _arrays(leaves)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in stored)]
    explicit = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
    # Only the outer `jit` or `partition` knows how automatic axes shard its tracers.
    if mesh is None or any(getattr(array, "spec", None) is None for array in tracers):
      return self._call_inline(signature, leaves, explicit)
    # The call's axes are automatic. Refs cannot change theirs, and `fn` may need explicit ones.
    if explicit and any(array.ref is not None for array in signature.array_types):
      return self._call_inline(signature, leaves, explicit)
    try:
      trace, target = self._trace(signature, with_constraints=True), self._target(mesh)
    except ValueError:
      if explicit is None:
        raise
      return self._call_inline(signature, leaves, explicit)
    flax_nnx.refuse_shared(given, trace.updated)

    def call(*stored: Any) -> list[jax.Array]:
      whole = map(_unpadded, stored, (array.shape for array in signature.array_types))
      return transforms.call(trace.jaxpr, target, list(whole))

    if explicit is None:
      return trace.out_tree.unflatten(call(*stored))

    # With explicit axes a result's sharding is part of its type, which has to divide its shape.
    def result_specs() -> list[jax.P]:
      jaxpr, _ = jax_internals.discharged(trace.jaxpr)
      planned = program.make(jaxpr, target, [None] * len(jaxpr.invars), [None] * len(jaxpr.outvars))
      return [
        specs.dividing(planned.spec(node), aval.shape, target.mesh)
        for node, aval in zip(planned.outputs, trace.jaxpr.out_avals)
      ]

    out_specs = self._remember(("types", trace.jaxpr), result_specs)
    with jax_internals.ambient_mesh(explicit):
      results = jax.sharding.auto_axes(call, out_sharding=out_specs)(*stored)
    return trace.out_tree.unflatten(results)

  def _call_inline(
    self, signature: Signature, leaves: Sequence[Any], explicit: AbstractMesh | None
  ) -> Any:
    """Makes the function a part of the outer program, with its specs as constraints."""

    def constrain(x: Any, spec: jax.P | None) -> Any:
      if spec is None or signature.mesh is None or isinstance(x, jax.Ref):
        return x
      if explicit:
        known = jax.P(*(geometry.axis_names(entry) or None for entry in spec))
        even = specs.dividing(known, np.shape(x), explicit)
        return jax.sharding.reshard(x, NamedSharding(explicit, even))
      sharding = NamedSharding(geometry.with_auto_axes(signature.mesh), spec)
      return _constrain(x, sharding)

    arrays = [
      constrain(_unpadded(uneven.storage(x), array.shape), array.spec)
      for x, array in zip(_arrays(leaves), signature.array_types)
    ]
    args, kwargs = signature.arguments(arrays)
    watcher = flax_nnx.Watcher((args, kwargs))
    results = self._fn(*args, **kwargs)
    outs = tracing.result_specs(results, signature.mesh, self._out_specs)
    flat = map(constrain, jax.tree.leaves(results), outs)
    return jax.tree.unflatten(jax.tree.structure(results), flat), watcher.updates(results, ())


# Outside `jit`, JAX refuses a constraint that does not divide the shape.
_constrain = jax.jit(jax.lax.with_sharding_constraint, static_argnums=1, inline=True)


def _arrays(leaves: Sequence[Any]) -> list[Any]:
  return [x for x in leaves if not isinstance(x, Static)]


def _unpadded(stored: Any, shape: geometry.Shape) -> Any:
  return uneven.resize(stored, shape) if shape else stored


def _shape_struct(aval: Any, sharding: NamedSharding | None) -> jax.ShapeDtypeStruct:
  """An uneven sharding is given on automatic axes, where it is no part of the type."""
  if sharding and geometry.padded_shape(aval.shape, sharding) != aval.shape:
    sharding = sharding.update(mesh=geometry.with_auto_axes(sharding.mesh))
  return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _platform(mesh: geometry.AnyMesh) -> str:
  if isinstance(mesh, Mesh):
    return mesh.devices.flat[0].platform
  device = mesh.abstract_device
  return device.platform if device else jax.devices()[0].client.platform


def _call(dispatch: _Dispatch, arrays: Sequence[Any]) -> Any:
  run = dispatch.run
  given = [*arrays, *run.closed_over]
  operands = list(given)
  if len({id(given[n]) for n in dispatch.refs}) < len(dispatch.refs):
    raise ValueError("the function gets one ref more than once, as an argument or by closure")
  for n in dispatch.to_unwrap:
    operands[n] = uneven.storage(given[n])
  for n in dispatch.to_move:
    operands[n] = _moved(given[n], run.in_shardings[n])
  results = run.jitted(*operands)
  for n in dispatch.to_move:
    x, array = given[n], run.in_types[n]
    if array.ref is not None:
      value = uneven.wrap(array.shape, run.in_shardings[n], jax.freeze(operands[n]))
      x[...] = creation.device_put(value, x.sharding)
    elif array.donated and isinstance(x, jax.Array | uneven.UnevenArray) and not x.is_deleted():
      x.delete()  # What was donated is its copy.
  for n in dispatch.to_wrap:
    results[n] = uneven.wrap(run.out_shapes[n], run.out_shardings[n], results[n])
  return run.trace.out_tree.unflatten(results)


def _must_move(x: Any, sharding: NamedSharding | None) -> bool:
  """Whether `x` is other than `jax.jit` needs it. That can replicate a host's array itself."""
  if sharding is None:
    return False
  held, shape = getattr(x, "sharding", None), getattr(x, "shape", ())
  if held is None:
    return any(sharding.spec) or not sharding.is_fully_addressable
  if not isinstance(held, NamedSharding) or held.mesh != sharding.mesh:
    return True
  return held.memory_kind != sharding.memory_kind or _axes(held, shape) != _axes(sharding, shape)


def _axes(sharding: NamedSharding, shape: geometry.Shape) -> list[tuple[Any, ...]]:
  return [geometry.axis_names(entry) for entry in geometry.entries(sharding.spec, len(shape))]


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _resharder(target: jax.P) -> Partitioned:
  return Partitioned(lambda x: x, out_specs=target)


def _moved(x: Any, sharding: NamedSharding | None) -> Any:
  """The padded form of `x` under `sharding`. For a ref, a ref to that."""
  if sharding is None:
    return x
  if isinstance(x, jax.Ref):
    return jax.new_ref(_moved(x[...], sharding)) if _must_move(x, sharding) else x
  held = getattr(x, "sharding", None)
  if isinstance(held, NamedSharding) and held == sharding.update(spec=held.spec):
    return uneven.storage(_resharder(sharding.spec)(x))
  return uneven.storage(creation.device_put(x, sharding))


uneven_arrays.connect(Partitioned)
