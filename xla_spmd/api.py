"""A partitioned function: it plans once for each signature, and is called on sharded arrays."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import geometry, uneven
from smalti.jaxlib_ext.jaxprs import grids
from smalti.xla_spmd import (
  arguments,
  executable,
  flax_nnx,
  placement,
  tracing,
  transforms,
  uneven_arrays,
)
from smalti.xla_spmd.dispatch import Dispatch, moved
from smalti.xla_spmd.executable import Executable
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.lowering import report
from smalti.xla_spmd.rules.rule import Target
from smalti.xla_spmd.signature import Signature, Static

T = TypeVar("T")

# How many signatures of one function are remembered.
_CACHE_SIZE = 256

# What a call with no mesh is planned for.
_ONE_DEVICE = AbstractMesh((1,), ("devices",))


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
        results, updates = dispatch(_arrays(leaves))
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
        array.abstract(sharding) if sharding and array.ref is None else moved(x, sharding)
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

  def _dispatch(self, leaves: Sequence[Any], tree: PyTreeDef) -> Dispatch:
    for x in leaves:
      if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(f"a call needs arrays, but got {x}; `plan` and `lower` take shapes")
    signature, run = self._executable(leaves, tree)
    if isinstance(signature.mesh, AbstractMesh):
      raise ValueError("an AbstractMesh has no devices to run on; use `plan`, `lower` or a Mesh")
    return Dispatch(run, _arrays(leaves))

  def _call_traced(self, leaves: Sequence[Any], tree: PyTreeDef, given: Any) -> Any:
    """A call under a JAX transformation, which `transforms.py` explains."""
    signature, stored = self._signature(leaves, tree), list(map(uneven.storage, _arrays(leaves)))
    explicit = transforms.explicit_mesh(stored)
    inline = functools.partial(transforms.inline, self._fn, signature, stored, self._out_specs)
    if signature.mesh is None or transforms.must_inline(signature, stored):
      return inline()
    try:
      trace, target = self._trace(signature, with_constraints=True), self._target(signature.mesh)
    except ValueError:
      if explicit is None:
        raise
      return inline()  # The function may be written for explicit axes.
    flax_nnx.refuse_shared(given, trace.updated)
    call = functools.partial(transforms.call, trace.jaxpr, target, signature)
    if explicit is None:
      return trace.out_tree.unflatten(call(*stored))
    key = "types", trace.jaxpr
    out_specs = self._remember(key, lambda: transforms.typed_specs(trace.jaxpr, target))
    with jax_internals.ambient_mesh(explicit):
      results = jax.sharding.auto_axes(lambda *xs: call(*xs), out_sharding=out_specs)(*stored)
    return trace.out_tree.unflatten(results)


def _arrays(leaves: Sequence[Any]) -> list[Any]:
  return [x for x in leaves if type(x) is not Static]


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


uneven_arrays.connect(Partitioned)
