"""Rules for `emit_pipeline` where it is a primitive. JAX expands it into copies and a loop."""

from collections.abc import Sequence
from typing import Any

from smalti.pallas.compat import pipelines
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import transforms

_PARAMETERS = """
  args_tree body_jaxpr core_axis core_axis_name dimension_semantics grid_mapping no_pipelining
  num_cores output_wait_read_only refs_tree tiling trace_scopes _explicit_indices
"""


@rule("emit_pipeline", takes=_PARAMETERS)
def _pipeline(ctx: Context, *args: Lowered, **params: Any) -> Sequence[Lowered]:
  names, sizes = tuple(ctx.axis_sizes), tuple(ctx.axis_sizes.values())
  jaxpr = pipelines.expand(ctx.in_avals, params, names, sizes)
  return ctx.replace(synthetic=True).lower(jaxpr, *args)


@rule("pipeline_body", ignores="num_inputs")
def _body(ctx: Context, *leaves: Lowered, jaxpr: Any, in_tree: Any) -> Sequence[Lowered]:
  body = pipelines.Body.of(jaxpr, in_tree, leaves)
  resolved = [transforms.resolve(ctx, window) for window in body.windows]
  program_ids = [*body.program_ids, *ctx.program_ids[len(body.program_ids) :]]
  inner = ctx.replace(synthetic=False, program_ids=program_ids)
  return inner.lower(jaxpr, *body.scalars, *resolved)
