"""Everything that the partitioner takes from JAX's private modules."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import (
  api_util,
  array,
  config,
  core,
  custom_partitioning_sharding_rule,
  dispatch,
  flattree,
  source_info_util,
)
from jax._src import mesh as mesh_lib
from jax._src.frozen_dict import FrozenDict
from jax._src.interpreters import partial_eval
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

apply_primitive = dispatch.apply_primitive
hoist_consts_to_refs = state_utils.hoist_consts_to_refs
parse_rule = custom_partitioning_sharding_rule.str_to_sdy_sharding_rule
random_bits = prng.random_bits_impl_base
random_fold_in = prng.random_fold_in_impl_base
random_seed = prng.random_seed_impl_base
random_split = prng.random_split_impl_base
raw_bits = prng.raw_bits_impl_base
trace_context = config.trace_context
wrap_keys = prng.random_wrap


def is_tracing() -> bool:
  return not core.trace_state_clean()


def simplified(jaxpr: Jaxpr) -> Jaxpr:
  """`jaxpr` without dead code, and with high-level primitives expressed in ordinary ones."""
  if jaxpr.is_high:
    return partial_eval.lower_jaxpr2(jaxpr)
  return partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0]


def without_consts(jaxpr: Jaxpr) -> Jaxpr:
  """`jaxpr` with its constants as leading arguments."""
  return jaxpr.with_consts(())


def current_mesh() -> jax.sharding.Mesh | jax.sharding.AbstractMesh | None:
  """The mesh of `jax.set_mesh` or of `with mesh:`, with its devices if those are known."""
  concrete, legacy = mesh_lib.get_concrete_mesh(), mesh_lib.thread_resources.env.physical_mesh
  return next((m for m in (concrete, legacy, mesh_lib.get_abstract_mesh()) if not m.empty), None)


@contextlib.contextmanager
def ambient_mesh(mesh: jax.sharding.AbstractMesh | None) -> Iterator[None]:
  """Replaces the mesh of `jax.set_mesh`, whatever its size, and also inside a trace."""
  abstract = mesh_lib.abstract_mesh_context_manager.swap_local(mesh or mesh_lib.empty_abstract_mesh)
  concrete = mesh_lib.device_context.swap_local(mesh_lib.empty_concrete_mesh)
  try:
    yield
  finally:
    mesh_lib.abstract_mesh_context_manager.set_local(abstract)
    mesh_lib.device_context.set_local(concrete)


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
  with config.mutable_array_checks(False):
    return partial_eval.trace_to_jaxpr_nocache(function, flattree.flatten_args(*avals), info)[0]


def debug_info(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
  """What JAX's messages call `function` and the leaves of its arguments."""
  return api_util.debug_info("partition", function, args, kwargs)


def discharged(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
  """`jaxpr` with arrays in place of refs, and the refs that it closed over.

  The values of those follow its arguments, and each ref's final value follows its results.
  """
  is_ref = [isinstance(var.aval, AbstractRef) for var in jaxpr.all_invars]
  if not any(is_ref) and core.internal_mutable_array_effect not in jaxpr.effects:
    return jaxpr, []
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
  return jaxpr.replace(debug_info=original.debug_info._replace(arg_names=tuple(names)))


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


def pipelines_as_primitives() -> contextlib.AbstractContextManager[None]:
  """Makes a TPU's `emit_pipeline` one equation and not copies and a loop, if JAX can."""
  option = getattr(config, "use_emit_pipeline_primitive", None)
  return contextlib.nullcontext() if option is None else option(True)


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
