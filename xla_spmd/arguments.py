"""Reads a call's arguments: which are static or donated, their types, and their specs."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import KeyPath, PyTreeDef

from smalti.jaxlib_ext.arrays import geometry, uneven
from smalti.xla_spmd import placement, specs
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.signature import ArrayType, Signature, Static, type_of

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None

# The spec of an argument that keeps the sharding that it has.
_AS_IT_IS = object()
_CACHE_SIZE = 256


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
  try:
    return list(inspect.signature(fn).parameters.values())
  except (TypeError, ValueError):
    return None


def _positional(parameters: Sequence[inspect.Parameter]) -> list[str]:
  return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@dataclasses.dataclass(frozen=True)
class Selection:
  """Some of a function's parameters, whether they are passed by position or by keyword."""

  numbers: frozenset[int]
  names: frozenset[str]

  @staticmethod
  def of(fn: Callable[..., Any], numbers: Numbers, names: Names, option: str) -> "Selection":
    """`option` is "static" or "donate"."""
    if numbers is not None and not isinstance(numbers, Iterable):
      numbers = [numbers]
    try:
      by_number = set(map(operator.index, () if numbers is None else numbers))
    except TypeError:
      raise TypeError(f"{option}_argnums must be integers, but it is {numbers!r}") from None
    by_name = {names} if isinstance(names, str) else set(names or ())
    parameters = _parameters(fn)
    if parameters is None:
      return Selection(frozenset(by_number), frozenset(by_name))

    positional, kinds = _positional(parameters), {p.kind for p in parameters}
    known = range(-len(positional), len(positional))
    if inspect.Parameter.VAR_POSITIONAL not in kinds and (extra := by_number.difference(known)):
      raise ValueError(
        f"{option}_argnums has {min(extra)}, but the function takes {len(positional)} positional "
        "arguments"
      )
    unknown = by_name.difference(p.name for p in parameters)
    if inspect.Parameter.VAR_KEYWORD not in kinds and unknown:
      raise ValueError(
        f"{option}_argnames has {min(unknown, key=str)!r}, which is no parameter of the function"
      )
    both = {n: name for n, name in enumerate(positional) if n in by_number or name in by_name}
    return Selection(frozenset(by_number.union(both)), frozenset(by_name.union(both.values())))

  def has(self, key: int | str, count: int) -> bool:
    """Whether it has the keyword `key`, or the position `key` of `count`."""
    return key in self.names if isinstance(key, str) else bool({key, key - count} & self.numbers)


@dataclasses.dataclass(frozen=True)
class _Layout:
  """What follows from the structure of a call's arguments alone."""

  specs: Sequence[Any]  # For each leaf.
  may_be_static: Sequence[int]  # The leaves whose spec is None.


class Reader:
  """Reads the arguments of one function."""

  def __init__(self, fn: Callable[..., Any], in_specs: Any, static: Selection, donated: Selection):
    self.static, self.donated = static, donated
    self._in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs
    self._names = _positional(_parameters(fn) or ())
    self._layout = functools.lru_cache(_CACHE_SIZE)(self._find_layout)
    if both := (static.names & donated.names or static.numbers & donated.numbers):
      raise ValueError(f"the argument {min(both)!r} cannot be both static and donated")

  def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], PyTreeDef]:
    """The leaves and structure of `(args, kwargs)`. Each static argument is one `Static` leaf."""
    if self.static.numbers or self.static.names:
      count = len(args)
      args = tuple(self._marked(n, x, count) for n, x in enumerate(args))
      kwargs = {name: self._marked(name, x, count) for name, x in kwargs.items()}
    leaves, tree = jax.tree.flatten((args, kwargs))
    for n in self._layout(tree).may_be_static:
      if not isinstance(leaves[n], Static) and not hasattr(leaves[n], "shape"):
        leaves[n] = Static(leaves[n], type(leaves[n]))
    return leaves, tree

  def fingerprint(self, leaves: Sequence[Any], tree: PyTreeDef) -> Hashable:
    """Equal for calls whose arguments have the same types and shardings. Each call takes one."""
    array = jax_internals.ArrayImpl
    try:
      return tree, tuple([(x.aval, x.sharding) if type(x) is array else _key(x) for x in leaves])
    except TypeError:
      self.signature(leaves, tree, None)  # It says which argument is at fault.
      raise

  def signature(
    self, leaves: Sequence[Any], tree: PyTreeDef, mesh: geometry.AnyMesh | None
  ) -> Signature:
    """An array's spec is None if it is a tracer whose sharding is not known."""
    count = len(tree.children()[0].children())
    found: list[ArrayType | Static] = []
    for path, leaf, spec in zip(specs.paths(tree), leaves, self._layout(tree).specs):
      if isinstance(leaf, Static):
        found.append(leaf)
        continue
      name = functools.partial(self.name, path)
      try:
        array = type_of(leaf)
      except TypeError:
        raise TypeError(
          f"{name()} is not an array, but a {type(leaf).__name__}; name it in `static_argnames`"
        ) from None
      if spec is _AS_IT_IS:
        spec = placement.spec_on(mesh, leaf)
      else:
        spec = jax.P() if spec is None else spec
        specs.check(spec, array.shape, mesh, "in_specs", name)
      donated = self.donated.has(_key_of(path), count) and array.ref is None
      found.append(array._replace(spec=spec, donated=donated))
    return Signature(tree, tuple(found), mesh)

  def name(self, path: KeyPath) -> str:
    """What messages call the leaf at `path`."""
    key, rest = _key_of(path), jax.tree_util.keystr(path[2:])
    if isinstance(key, str):
      return f"argument {key}{rest}"
    position = f"args[{key}]{rest}"
    if key < len(self._names):
      return f"argument {self._names[key]}{rest} ({position})"
    return f"argument {position}"

  def _marked(self, key: int | str, value: Any, count: int) -> Any:
    if not self.static.has(key, count):
      return value
    try:
      hash(value)
    except TypeError:
      name = self._names[key] if isinstance(key, int) and key < len(self._names) else key
      raise ValueError(
        f"the static argument {name!r} must be hashable, but it is a {type(value).__name__}"
      ) from None
    return Static(value, type(value))

  def _find_layout(self, tree: PyTreeDef) -> _Layout:
    positional, keywords = tree.children()
    prefix, count = self._in_specs, len(positional.children())
    if prefix is None:
      return _Layout([_AS_IT_IS] * tree.num_leaves, ())
    # As with `jax.jit`, the specs may leave out the static arguments.
    dynamic = [n for n in range(count) if not self.static.has(n, count)]
    if type(prefix) is tuple and len(prefix) == len(dynamic):
      prefix = tuple(map(dict(zip(dynamic, prefix)).get, range(count)))
    found = specs.for_leaves(prefix, positional, "in_specs")
    optional = [n for n, spec in enumerate(found) if spec is None]
    return _Layout(found + [_AS_IT_IS] * keywords.num_leaves, optional)


def _key_of(path: KeyPath) -> int | str:
  """The position or keyword of the argument that holds the leaf at `path`."""
  return path[1].key if path[0].idx else path[1].idx


def _key(leaf: Any) -> object:
  if isinstance(leaf, uneven.UnevenArray):
    return uneven.storage(leaf).aval, leaf.sharding, leaf.shape
  if isinstance(leaf, Static):
    return leaf
  return type_of(leaf), getattr(leaf, "sharding", None), type(leaf)
