"""Everything that the partitioner takes from JAX's private modules, in any supported release.

Before 0.11, a jaxpr that holds the values of its constants is a `ClosedJaxpr`. `Jaxpr` in the
partitioner's annotations stands for both.
"""

import contextlib
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax._src import (
  api_util,
  array,
  config,
  core,
  custom_partitioning_sharding_rule,
  dispatch,
  linear_util,
  source_info_util,
)
from jax._src import mesh as mesh_lib
from jax._src.frozen_dict import FrozenDict
from jax._src.interpreters import ad, partial_eval
from jax._src.lax.control_flow import conditionals
from jax._src.pallas import core as pallas_core
from jax._src.pallas import mpmd
from jax._src.pallas.mosaic import core as tpu_core
from jax._src.random import prng
from jax._src.state import discharge
from jax._src.state import types as state_types
from jax._src.state import utils as state_utils
from jax.extend.core import Jaxpr, JaxprEqn

AbstractRef = state_types.AbstractRef
ArrayImpl = array.ArrayImpl

parse_rule = custom_partitioning_sharding_rule.str_to_sdy_sharding_rule
random_bits = prng.random_bits_impl_base
random_fold_in = prng.random_fold_in_impl_base
random_seed = prng.random_seed_impl_base
random_split = prng.random_split_impl_base
raw_bits = getattr(prng, "raw_bits_impl_base", None)  # It comes with its primitive.
trace_context = config.trace_context
wrap_keys = prng.random_wrap

_HAS_CLOSED_JAXPRS = not hasattr(Jaxpr, "consts")
_MESHES: Any = mesh_lib if hasattr(mesh_lib, "device_context") else config


def is_tracing() -> bool:
  return not core.trace_state_clean()


def consts(jaxpr: Jaxpr) -> Sequence[Any]:
  """The values of its first inputs."""
  return getattr(jaxpr, "consts", ())


def inputs(jaxpr: Jaxpr) -> list[Any]:
  """The variables of its constants, and then of its arguments."""
  return [*jaxpr.constvars, *jaxpr.invars]


def _open(jaxpr: Any) -> Any:
  """The form in which a kernel or a scope holds its body."""
  return getattr(jaxpr, "jaxpr", jaxpr) if _HAS_CLOSED_JAXPRS else jaxpr


def _closed(jaxpr: Any, values: Sequence[Any]) -> Any:
  return (
    jax.extend.core.ClosedJaxpr(jaxpr, values) if _HAS_CLOSED_JAXPRS else jaxpr.with_consts(values)
  )


def register_abstract(kind: type, typeof: Callable[[Any], Any]) -> None:
  """Lets a `kind` stand for its type, as in `jax.eval_shape`, though JAX cannot compute on it."""

  def abstractify(x: Any) -> Any:
    # One table also serves `jax.typeof`, whose TypeError is how JAX knows to refuse a value.
    if sys._getframe(1).f_code is not core.shaped_abstractify.__code__:
      raise TypeError(f"JAX cannot compute on {x!r} of type {kind}")
    return typeof(x)

  core.pytype_aval_mappings[kind] = abstractify


def simplified(jaxpr: Jaxpr) -> Jaxpr:
  """`jaxpr` without dead code, and with high-level primitives expressed in ordinary ones."""
  if jaxpr.is_high:
    return partial_eval.lower_jaxpr2(_closed(_open(jaxpr), consts(jaxpr)))
  live, _ = partial_eval.dce_jaxpr(_open(jaxpr), True, instantiate=True)
  return _closed(live, consts(jaxpr)) if _HAS_CLOSED_JAXPRS else live


def without_consts(jaxpr: Jaxpr) -> Jaxpr:
  """`jaxpr` with its constants as leading arguments."""
  if _HAS_CLOSED_JAXPRS:
    return partial_eval.convert_constvars_jaxpr(_open(jaxpr))
  return jaxpr.with_consts(())


def current_mesh() -> jax.sharding.Mesh | jax.sharding.AbstractMesh | None:
  """The mesh of `jax.set_mesh` or of `with mesh:`, with its devices if those are known."""
  concrete, legacy = mesh_lib.get_concrete_mesh(), mesh_lib.thread_resources.env.physical_mesh
  return next((m for m in (concrete, legacy, mesh_lib.get_abstract_mesh()) if not m.empty), None)


def hoist_consts_to_refs(jaxpr: Jaxpr) -> Jaxpr:
  return state_utils.hoist_consts_to_refs(_open(jaxpr))


def call_primitive(name: str) -> Any:
  """A new primitive that JAX transforms as a call of its `call_jaxpr`, keeping other parameters."""
  if hasattr(jax.extend.core, "register_call_primitive_rules"):
    primitive: Any = core.Primitive(name)
    jax.extend.core.register_call_primitive_rules(primitive)
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
    return primitive
  return _old_call_primitive(name, core, ad, discharge)


def _old_call_primitive(name: str, core: Any, ad: Any, discharge: Any) -> Any:
  """Before 0.11.1, a call is bound to a function, which each transformation wraps."""
  primitive = core.CallPrimitive(name)
  tables: Any = partial_eval.dce_rules, partial_eval.partial_eval_jaxpr_custom_rules
  for rules in tables:
    rules[primitive] = rules[core.call_p]
  ad.fancy_transposes[primitive] = functools.partial(ad.call_transpose_fancy, primitive)
  rule = functools.partial(discharge._call_primitive_discharge_rule, primitive)
  discharge.register_discharge_rule(primitive)(rule)

  @primitive.def_impl
  def run(function: Any, *args: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
      return jax.jit(lambda *args: primitive.bind(*args, subfuns=(function,), **params))(*args)

  return primitive


@contextlib.contextmanager
def ambient_mesh(mesh: jax.sharding.AbstractMesh | None) -> Iterator[None]:
  """Replaces the mesh of `jax.set_mesh`, whatever its size, and also inside a trace."""
  abstract = _MESHES.abstract_mesh_context_manager.swap_local(mesh or mesh_lib.empty_abstract_mesh)
  concrete = _MESHES.device_context.swap_local(mesh_lib.empty_concrete_mesh)
  try:
    yield
  finally:
    _MESHES.abstract_mesh_context_manager.set_local(abstract)
    _MESHES.device_context.set_local(concrete)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
  """Restores the source line and settings under which `eqn` was traced, except for the mesh."""
  mesh = jax.sharding.get_abstract_mesh()
  checks_vma = config._check_vma.value
  name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
  with (
    source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack),
    eqn.ctx.manager,
    ambient_mesh(mesh),
    config._check_vma(checks_vma),
  ):
    yield


def user_lines(eqn: JaxprEqn) -> Iterator[tuple[str, int]]:
  """The frames outside JAX that led to `eqn`, innermost first."""
  for frame in source_info_util.user_frames(eqn.source_info.traceback):
    yield frame.file_name, frame.start_line


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
  """How many of a scan's operands are constants, and how many are carries."""
  if "num_carry" in eqn.params:  # Before 0.11.
    return eqn.params["num_consts"], eqn.params["num_carry"]
  consts, carries, _ = eqn.params["ft_in"].unpack()
  return len(consts), len(carries)


def switch_like(eqn: JaxprEqn, index: Any, branches: Sequence[Callable[[], Any]]) -> Any:
  """`lax.switch`, which still chooses by platform if the `cond` in `eqn` did."""
  platforms = eqn.params.get("branches_platforms")
  return conditionals._switch_internal(index, branches, (), branches_platforms=platforms)


def literal(atom: core.Literal) -> Any:
  """The value of `atom`, on no mesh. JAX would reshard it, which a kernel's backend may refuse."""
  aval = getattr(atom.val, "aval", None)
  if not isinstance(atom.val, np.ndarray) or aval is None or aval.sharding.mesh.empty:
    return atom.val
  return type(atom.val)(atom.val, core.ShapedArray(aval.shape, aval.dtype, aval.weak_type))


def key_impl(dtype: Any) -> Any:
  return dtype._impl


def trace(function: Callable[..., Any], avals: Sequence[Any], info: Any = None) -> Jaxpr:
  """Like `jax.make_jaxpr`, for abstract values of any kind, refs included."""
  info = info or debug_info(function, avals, {})
  names = info.arg_names if len(info.arg_names or ()) == len(avals) else None
  info = info.with_unknown_names()._replace(arg_names=names)
  with config.mutable_array_checks(False):
    flat = linear_util.wrap_init(lambda *args: jax.tree.leaves(function(*args)), debug_info=info)
    jaxpr, _, values = partial_eval.trace_to_jaxpr_dynamic(flat, avals)
  return _closed(jaxpr, values)


def with_line_of(jaxpr: Any, original: Jaxpr) -> Jaxpr:
  """`jaxpr` as if it were defined where `original` is, whose arguments it does not have."""
  moved = _open(jaxpr).replace(debug_info=original.debug_info.with_unknown_names())
  return _closed(moved, jaxpr.consts) if _HAS_CLOSED_JAXPRS else moved


def debug_info(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
  """What JAX's messages call `function` and the leaves of its arguments."""
  return api_util.debug_info("partition", function, args, kwargs)


def discharged(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
  """`jaxpr` with arrays in place of refs, and the refs that it closed over.

  The values of those follow its arguments, and each ref's final value follows its results.
  """
  is_ref = [isinstance(var.aval, AbstractRef) for var in inputs(jaxpr)]
  if not any(is_ref) and core.internal_mutable_array_effect not in jaxpr.effects:
    return jaxpr, []
  jaxpr = _closed(_open(jaxpr), consts(jaxpr))
  count, body = len(jaxpr.invars), without_consts(jaxpr)

  def hoisted(*args: Any) -> list[Any]:
    refs = iter(args[count:])
    consts = [next(refs) if hoists else c for c, hoists in zip(jaxpr.consts, is_ref)]
    return core.eval_jaxpr(body, (), *consts, *args[:count])

  if any(is_ref[: len(jaxpr.consts)]):
    avals = [var.aval for var in itertools.compress(jaxpr.constvars, is_ref)]
    closed_over = list(itertools.compress(jaxpr.consts, is_ref))
    return discharged(trace(hoisted, [*jaxpr.in_avals, *avals]))[0], closed_over
  return discharge.discharge_state(jaxpr), []


def named_like(jaxpr: Jaxpr, original: Jaxpr, inserted: Mapping[int, str]) -> Jaxpr:
  """`jaxpr` under the name and line of `original`, whose arguments it has, with some `inserted`."""
  count, names = len(jaxpr.invars) - len(inserted), list(original.debug_info.arg_names or ())
  names = ([""] * count + names)[len(names) :]  # The first may have become constants.
  for position, name in sorted(inserted.items()):
    names.insert(position, name)
  return _open(jaxpr).replace(debug_info=original.debug_info._replace(arg_names=tuple(names)))


def on_this_mesh(aval: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Any:
  """The type of an array or ref as one device of the ambient mesh holds it."""
  if isinstance(aval, AbstractRef):
    return aval.update(inner_aval=on_this_mesh(aval.inner_aval, shape, dtype))
  if not isinstance(aval, core.ShapedArray):
    return aval
  shape = aval.shape if shape is None else tuple(shape)
  return aval.update(
    shape=shape,
    dtype=aval.dtype if dtype is None else dtype,
    sharding=core.get_cur_mesh_sharding(jax.P(*[None] * len(shape))),
    manual_axis_type=core.ManualAxisType(),
  )


def inside_kernel_on(mesh: Any) -> contextlib.AbstractContextManager[None]:
  """What a kernel's body is traced under, if `pl.kernel` runs it on `mesh`."""
  return mpmd.mpmd_map_tracing_context(mesh, (mesh,))


def reads_pipelines() -> bool:
  """Whether the body of an `emit_pipeline` equation takes its step and grid, as from 0.12.1."""
  from jax._src.pallas.mosaic import pipeline  # Its user has imported it already.

  return hasattr(pipeline, "_rebind_grid_mapping_consts")


class _BindsToNone:
  """Stands in for a primitive with no results. A kernel may return None, but not a list."""

  def __init__(self, primitive: Any):
    self.primitive = primitive

  def bind(self, *args: Any, **params: Any) -> None:
    self.primitive.bind(*args, **params)


@contextlib.contextmanager
def pipelines_as_primitives() -> Iterator[None]:
  """Makes a TPU's `emit_pipeline` one equation and not copies and a loop, if that can be read."""
  if not reads_pipelines():
    yield
    return
  module: Any = importlib.import_module("jax._src.pallas.mosaic.pipeline")
  primitive = getattr(module.emit_pipeline_p, "primitive", module.emit_pipeline_p)
  module.emit_pipeline_p = _BindsToNone(primitive)
  try:
    with config.use_emit_pipeline_primitive(True):
      yield
  finally:
    module.emit_pipeline_p = primitive


def _block_field(mapping: Any) -> str:
  has_new_name = "block_aval" in mapping.__dataclass_fields__  # From 0.12.1.
  return "block_aval" if has_new_name else "transformed_block_aval"


def block_aval(mapping: Any) -> Any:
  """The type of the ref that a block mapping gives its kernel."""
  return getattr(mapping, _block_field(mapping))


def mapping_on_this_mesh(mapping: Any, shape: Sequence[int], dtype: Any, index_map: Jaxpr) -> Any:
  """A block mapping for one device's part of its array, which has `shape`."""
  return mapping.replace(
    array_aval=on_this_mesh(mapping.array_aval, shape, dtype),
    index_map_jaxpr=index_map,
    **{_block_field(mapping): on_this_mesh(block_aval(mapping), dtype=dtype)},
  )


def prefetched_ref(x: jax.Array) -> Any:
  """The type of `x` as a scalar-prefetch operand of a TPU kernel."""
  return state_types.AbstractRef(jax.typeof(x), tpu_core.MemorySpace.SMEM)


def whole_array_mapping(x: jax.Array, grid: Any, on_mosaic_gpu: bool) -> Any:
  """A block mapping that shows a GPU kernel all of `x`, in global memory."""
  space: Any = pallas_core.MemorySpace.DEFAULT
  if on_mosaic_gpu:
    from jax.experimental.pallas import mosaic_gpu  # Its user has imported it already.

    space = mosaic_gpu.GMEM
  return pallas_core.BlockSpec(memory_space=space).to_block_mapping(
    "grid offsets",
    jax.typeof(x),
    index_map_avals=grid.index_map_avals,
    index_map_tree=grid.index_map_tree,
    grid=grid.grid,
    vmapped_dims=grid.vmapped_dims,
  )
