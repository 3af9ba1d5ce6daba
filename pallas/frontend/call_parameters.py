"""Refuses a `pallas_call` or `pl.kernel` that has a parameter which Smalti does not know.

Most of those listed here tune a chip's compiler, and cannot change a result.
"""

from collections.abc import Mapping
from typing import Any

from smalti.pallas.compat.backends import Backend
from smalti.pallas.frontend import avals, parameters
from smalti.pallas.frontend.semantics import Semantics

_CALL = """
  jaxpr jaxprs grid_mapping mesh meshes external_meshes out_avals input_output_aliases
  compiler_params interpret name debug cost_estimate metadata kernel_arg_transforms
"""
_GRID = """
  grid grid_names block_mappings index_map_tree index_map_avals vmapped_dims scratch_avals
  num_index_operands num_inputs num_outputs debug
"""
_BLOCK = """
  block_shape block_aval index_map_jaxpr index_map_out_tree array_aval origin pipeline_mode debug
  transformed_block_aval
"""
_PIPELINE_MODE = "buffer_count use_lookahead revisit"
_COMPILER = {
  Backend.MOSAIC_TPU: """
    dimension_semantics collective_id has_side_effects allow_input_fusion vmem_limit_bytes flags
    internal_scratch_in_bytes serialization_format disable_bounds_checks disable_semaphore_checks
    skip_device_barrier allow_collective_id_without_custom_barrier shape_invariant_numerics
    use_tc_tiling_on_sc needs_layout_passes fuse_transposed_lhs_in_matmul opt_level
    use_compiler_pipeline_emitter
  """,
  Backend.MOSAIC_GPU: """
    dimension_semantics collective_id approx_math max_concurrent_steps
    unsafe_no_auto_barriers reduction_scratch_bytes lowering_semantics skip_device_barrier
    is_multi_process profile_space profile_dir profile_trace_scope profile_bounds_check
  """,
  Backend.TRITON: "num_warps num_stages",
}
_INTERPRETER = """
  detect_races on_race out_of_bounds_reads uninitialized_memory num_cores_or_threads buffer_bounds
  dma_execution_mode random_seed skip_floating_point_ops vector_clock_size logging_mode
  allow_hbm_allocation_in_run_scoped num_tma_threads_per_device inline_mgpu exact_dma_clock_slots
"""


def require_known(params: Mapping[str, Any], semantics: Semantics) -> None:
  parameters.Parameters(used=frozenset(_CALL.split())).select(params)
  if any(params.get("kernel_arg_transforms", ())):  # Before JAX 0.12.1.
    raise avals.Unsupported("with this release of JAX, only `plgpu.kernel` takes tiled scratch")
  if params["compiler_params"] is not None:
    known = _COMPILER[semantics.backend] if semantics.backend else ""
    parameters.require_known_fields(params["compiler_params"], known)
  if asked := semantics.interpreter_params:
    if getattr(asked, "grid_point_recorder", None):
      raise avals.Unsupported(
        "`grid_point_recorder` records the order in which JAX's interpreter takes the steps"
      )
    parameters.require_known_fields(asked, _INTERPRETER)
  if grid := params.get("grid_mapping"):
    parameters.require_known_fields(grid, _GRID)
    for block in grid.block_mappings:
      parameters.require_known_fields(block, _BLOCK)
      if block.pipeline_mode is not None:
        parameters.require_known_fields(block.pipeline_mode, _PIPELINE_MODE)
