"""Matches `in_specs` and `out_specs` to arguments and results, and says what is wrong with them."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import KeyPath, PyTreeDef

from smalti.jaxlib_ext.arrays import geometry


def result_name(path: KeyPath) -> str:
  return f"result{jax.tree_util.keystr(path)}" if path else "the result"


def _is_spec(x: Any) -> bool:
  return x is None or isinstance(x, jax.P)


def paths(tree: PyTreeDef) -> list[KeyPath]:
  skeleton = tree.unflatten([0] * tree.num_leaves)
  return [path for path, _ in jax.tree.leaves_with_path(skeleton)]


def for_leaves(specs: Any, tree: PyTreeDef, kind: str) -> list[Any]:
  """One spec for each leaf of `tree`, of which `specs` is a prefix."""
  prefix: Any
  found, prefix = jax.tree.flatten(specs, is_leaf=_is_spec)
  try:
    subtrees = prefix.flatten_up_to(tree.unflatten([0] * tree.num_leaves))
  except ValueError as e:
    what = "arguments" if kind == "in_specs" else "results"
    raise ValueError(
      f"{kind} must be a pytree prefix of the {what}, but it is {specs} and they are {tree}: {e}"
    ) from None
  return [spec for spec, subtree in zip(found, subtrees) for _ in jax.tree.leaves(subtree)]


def check(
  spec: Any,
  shape: tuple[int, ...],
  mesh: geometry.AnyMesh | None,
  kind: str,
  name: Callable[[], str],
) -> None:
  """Raises an error that begins with `kind` and `name()` if `spec` does not suit the array."""
  if spec is None:
    return
  if not _is_spec(spec):
    raise TypeError(f"{kind} for {name()} must be a PartitionSpec or None, but it is {spec!r}")
  subject = f"{kind} for {name()} is {spec}, which"
  if spec.unreduced or spec.reduced:
    raise ValueError(f"{subject} has reduced or unreduced axes; those are not supported")
  if len(spec) > len(shape):
    raise ValueError(
      f"{subject} has {len(spec)} entries, but the array has rank {len(shape)} (shape {shape})"
    )
  if kind == "in_specs" and not is_complete(spec):
    raise ValueError(f"{subject} leaves a dimension unconstrained; only results may")
  used = [axis for entry in spec for axis in geometry.axis_names(entry)]
  for axis in used:
    if mesh is None:
      raise ValueError(f"{subject} names an axis, but no argument is on a mesh; pass `mesh=`")
    if axis not in mesh.axis_names:
      raise ValueError(f"{subject} names the unknown axis {axis!r}; the mesh has {mesh.axis_names}")
    if used.count(axis) > 1:
      raise ValueError(f"{subject} repeats the axis {axis!r}; an axis can split one dimension only")


def is_complete(spec: jax.P) -> bool:
  return all(entry is not jax.P.UNCONSTRAINED for entry in spec)


def dividing(spec: jax.P, shape: geometry.Shape, mesh: geometry.AnyMesh) -> jax.P:
  """`spec` without the entries that do not divide `shape`, as JAX's types need it."""
  padded = geometry.padded_shape(shape, jax.NamedSharding(mesh, spec))
  return jax.P(*(entry if n == m else None for entry, n, m in zip(spec, shape, padded)))
