"""`jax.experimental.custom_partitioning`, which brings its own factors and per-device code.

Shardings propagate through its `sharding_rule`. Its `partition` callback is then offered them, and
the op becomes a `shard_map` of the function that the callback returns, with the specs that it asks
for. Where that cannot be, the op's own definition is partitioned instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from smalti.jaxlib_ext.arrays import geometry, uneven
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.planner._planner import Priority, Reduction
from smalti.xla_spmd.rules import rule
from smalti.xla_spmd.rules.rule import Dim, Expansion, Factor, Operation, Rule, register


@register("custom_partitioning")
def _custom_partitioning(op: Operation) -> Rule:
  declared = _declared_rule(op)
  factors, tensors, plain = _factors(op, declared) if declared else ([], rule.whole_tensors(op), [])
  avals, mesh = [*op.operands, *op.results], op.target.mesh

  def is_even(spec: jax.P, aval: Any, d: int) -> bool:
    return geometry.padded_shape(aval.shape, NamedSharding(mesh, spec))[d] == aval.shape[d]

  def is_safe(specs: Sequence[jax.P], collective_axes: set[Any]) -> bool:
    """Padding is harmless only where each device treats its part on its own."""
    return all(
      is_even(spec, aval, d)
      or (dim in plain and collective_axes.isdisjoint(geometry.axis_names(e)))
      for spec, aval, dims in zip(specs, avals, tensors)
      for d, (e, dim) in enumerate(zip(spec, dims))
    )

  def rewrite(found: Sequence[jax.P]) -> Expansion:
    offered = [
      jax.P(*(e if dim or not declared else None for e, dim in zip(spec, dims)))
      for spec, dims in zip(found, tensors)
    ]
    even = [
      jax.P(*(e if is_even(spec, aval, d) else None for d, e in enumerate(spec)))
      for spec, aval in zip(offered, avals)
    ]
    for specs in dict.fromkeys([tuple(offered), tuple(even)]) if any(map(any, found)) else ():
      try:
        answer = _ask(op, specs)
      except ValueError:  # JAX's shardings refuse to describe an uneven shard.
        if list(specs) == even:
          raise
        continue
      if answer and is_safe(answer[1], _collective_axes(op, *answer)):
        return Expansion(_as_shard_map(op, *answer))
    return Expansion(jaxpr_as_fun(op.params["call"]))

  return Rule(factors, tensors, priority=Priority.CONTRACTION, rewrite=rewrite)


def _declared_rule(op: Operation) -> Any:
  """The op's `SdyShardingRule`, or None if it has none."""
  declared = op.params["sharding_rule"]
  if not callable(declared):
    return declared
  with mlir.make_ir_context(), ir.Location.unknown():
    operands, results = (
      [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in side]
      for side in (op.operands, op.results)
    )
    declared = declared(*op.params["static_args"], op.target.mesh, operands, results)
  declared, options = declared if isinstance(declared, list | tuple) else (declared, {})
  return jax_internals.parse_rule(declared, **options) if isinstance(declared, str) else declared


def _factors(
  op: Operation, declared: Any
) -> tuple[list[Factor], list[list[Dim | None]], list[Dim]]:
  """The factors and tensors of the rule, and those dimensions that only pass through."""
  avals = [*op.operands, *op.results]
  mappings = [*declared.operand_mappings, *declared.result_mappings]
  names = [_names(mapping, aval.ndim) for mapping, aval in zip(mappings, avals)]
  if len(mappings) != len(avals) or any(len(own) != a.ndim for own, a in zip(names, avals)):
    raise ValueError(
      f"the sharding rule {declared} of a custom_partitioning does not fit its operands and "
      f"results, whose shapes are {[aval.shape for aval in avals]}"
    )
  sizes = dict(declared.factor_sizes)
  compound: set[str] = set()
  for own, aval in zip(names, avals):
    for parts, size in zip(own, aval.shape):
      if len(parts) == 1:
        sizes[parts[0]] = min(size, sizes.get(parts[0], size))
      else:
        compound.update(parts)
  numbers = {name: n for n, name in enumerate(sizes)}

  def dim(parts: Sequence[str], size: int) -> Dim | None:
    """Of a compound factor, only the major part can be split."""
    scale = math.prod(sizes[part] for part in parts[1:])
    is_whole = parts[0] in declared.need_replication_factors or sizes[parts[0]] * scale != size
    return None if is_whole else Dim(numbers[parts[0]], scale)

  tensors = [list(map(dim, own, aval.shape)) for own, aval in zip(names, avals)]
  kept = set.intersection(*({p[0] for p in own} for own in names[len(op.operands) :]), set(sizes))
  kept -= {*declared.reduction_factors, *declared.permutation_factors, *compound}
  factors = [
    Factor(size, Reduction.SUM if name in declared.reduction_factors else Reduction.NONE)
    for name, size in sizes.items()
  ]
  return factors, tensors, [Dim(numbers[name]) for name in kept]


def _names(mapping: Sequence[Any], rank: int) -> list[tuple[str, ...]]:
  """The factors of each dimension. A leading ellipsis stands for as many as are left."""
  names = [(entry,) if isinstance(entry, str) else tuple(entry) for entry in mapping]
  if names and names[0][0].startswith("…"):
    group = names[0][0][1:] or "0"
    names[:1] = [(f"…{group}.{d}",) for d in range(rank - len(names) + 1)]
  return names


def _ask(op: Operation, specs: Sequence[jax.P]) -> tuple[Callable[..., Any], list[jax.P]] | None:
  """The callback's function of flat shards, and its specs. None if they are not on this mesh."""
  params, mesh, count = op.params, op.target.mesh, len(op.operands)
  in_tree, out_tree = params["in_tree"], params["out_tree"]
  if params["partition"] is None or not params["decode_shardings"]:
    return None
  shapes = [
    jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=NamedSharding(mesh, spec))
    for aval, spec in zip([*op.operands, *op.results], specs)
  ]
  _, local, outs, ins = params["partition"](
    *params["static_args"],
    mesh,
    in_tree.unflatten(shapes[:count]),
    out_tree.unflatten(shapes[count:]),
  )
  shardings = [*in_tree.flatten_up_to(ins), *out_tree.flatten_up_to(outs)]
  if not all(isinstance(s, NamedSharding) and s.mesh.shape == mesh.shape for s in shardings):
    return None
  wanted = [jax.P(*geometry.entries(s.spec, x.ndim)) for s, x in zip(shardings, shapes)]
  return lambda *xs: jax.tree.leaves(local(*in_tree.unflatten(xs))), wanted


def _as_shard_map(
  op: Operation, local: Callable[..., Any], specs: Sequence[jax.P]
) -> Callable[..., list[jax.Array]]:
  mesh, ins = op.target.mesh.abstract_mesh, specs[: len(op.operands)]
  outs = list(specs[len(ins) :])
  mapped = jax.shard_map(local, mesh=mesh, in_specs=tuple(ins), out_specs=outs, check_vma=False)

  def call(*xs: jax.Array) -> list[jax.Array]:
    padded = [geometry.padded_shape(x.shape, NamedSharding(mesh, s)) for x, s in zip(xs, ins)]
    ys = mapped(*map(uneven.resize, xs, padded))
    for y, aval, spec in zip(ys, op.results, outs, strict=True):
      if y.shape != geometry.padded_shape(aval.shape, NamedSharding(mesh, spec)):
        raise ValueError(
          f"the shards that a custom_partitioning returns under {spec} make an array of shape "
          f"{y.shape}, but its result has the shape {aval.shape}"
        )
    return [uneven.resize(y, aval.shape) for y, aval in zip(ys, op.results)]

  return call


def _collective_axes(op: Operation, local: Callable[..., Any], specs: Sequence[jax.P]) -> set[Any]:
  """The mesh axes along which `local` communicates, or asks where it is."""
  avals = list(map(jax_internals.on_this_mesh, op.operands))
  names: set[Any] = set()
  for eqn in evaluate.equations(jax_internals.trace(_as_shard_map(op, local, specs), avals)):
    for key in ("axes", "axis_name"):
      names.update(geometry.axis_names(eqn.params.get(key)))
  return names
