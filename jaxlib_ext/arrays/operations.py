"""The operators and methods of `UnevenArray`: each is `jax.Array`'s own, run by the partitioner.

The partitioner traces on true shapes, so no operation can see padding.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

# `Partitioned`, which lies above this package and sets this when it is imported.
partitioner: Any = None

# How many operations, each with its static arguments, stay compiled.
_CACHE_SIZE = 1024


@dataclasses.dataclass(frozen=True)
class _Traced:
  """Marks a Python number that is an operand, so that another value needs no new program."""

  value: Any


@dataclasses.dataclass(frozen=True)
class _Static:
  """An argument that is part of the program. Equal keys give the same program."""

  value: Any = dataclasses.field(compare=False)
  key: Any


def _constant(x: Any) -> _Static:
  """An array whose values decide the shape of a result."""
  value = np.array(reshard(x, jax.P()) if isinstance(x, Operations) else x)
  return _Static(value, (value.shape, value.dtype, value.tobytes()))


def _static(leaf: Any) -> _Static | None:
  if isinstance(leaf, _Static):
    return leaf
  if isinstance(leaf, _Traced | Operations | jax.Array | np.ndarray | np.inexact | float | complex):
    return None
  return _Static(leaf, (type(leaf), leaf))


@functools.lru_cache(_CACHE_SIZE)
def _partitioned(
  using: Any, fn: Callable[..., Any], tree: PyTreeDef, statics: Sequence[_Static | None]
) -> Callable[..., Any]:
  def operation(*operands: Any) -> Any:
    rest = iter(operands)
    args, kwargs = tree.unflatten(next(rest) if s is None else s.value for s in statics)
    return fn(*args, **kwargs)

  operation.__name__ = fn.__name__
  return using(operation)


def _apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
  leaves, tree = jax.tree.flatten((args, kwargs))
  for leaf in leaves:
    if isinstance(leaf, Operations):
      leaf._check_not_deleted()
  statics = tuple(map(_static, leaves))
  operands = [x.value if isinstance(x, _Traced) else x for x, s in zip(leaves, statics) if not s]
  return _partitioned(partitioner, fn, tree, statics)(*operands)


def _is_operand(x: Any) -> bool:
  return isinstance(x, Operations | jax.Array | np.ndarray | np.generic | int | float | complex)


def _operand(x: Any) -> Any:
  return _Traced(x) if isinstance(x, int | np.generic) else x


def _index(index: Any) -> Any:
  """Integers are operands, so that a loop over rows compiles once. Masks and slices are static."""
  if isinstance(index, tuple):
    return tuple(map(_index, index))
  if isinstance(index, slice):
    bounds = [n if n is None else operator.index(n) for n in (index.start, index.stop, index.step)]
    return _Static(slice(*bounds), (slice, *bounds))
  if isinstance(index, bool | np.bool_):
    return bool(index)
  if getattr(index, "dtype", None) == np.dtype(bool):
    return _constant(index)
  return _operand(index)


def _unary(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
  return lambda self: _apply(fn, self)


def _binary(fn: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[[Any, Any], Any]:
  def method(self: Any, other: Any) -> Any:
    if type(other) in (list, tuple):  # Or `==` would answer False, and `*` repeat the list.
      raise TypeError(f"{fn.__name__} needs arrays or numbers, not a {type(other).__name__}")
    if not _is_operand(other):
      return NotImplemented
    if reflected:
      return _apply(fn, _operand(other), self)
    # JAX multiplies out a power whose exponent it knows to be an integer.
    return _apply(fn, self, other if fn is operator.pow else _operand(other))

  return method


def _both(fn: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], ...]:
  return _binary(fn), _binary(fn, reflected=True)


def _method(name: str) -> Callable[..., Any]:
  def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)

  def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _apply(call, self, *args, **kwargs)

  call.__name__ = method.__name__ = name
  method.__doc__ = f"As `jax.Array.{name}`."
  return method


def _property(name: str) -> Any:
  def get(x: Any) -> Any:
    return getattr(x, name)

  get.__name__ = name
  return property(_unary(get), doc=f"As `jax.Array.{name}`.")


def _update(name: str) -> Callable[..., Any]:
  def call(x: Any, index: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(x.at[index], name)(*args, **kwargs)

  def method(self: "_Indexed", /, *args: Any, **kwargs: Any) -> Any:
    if "fill_value" in kwargs:  # JAX needs its value.
      kwargs["fill_value"] = _Static(kwargs["fill_value"], repr(kwargs["fill_value"]))
    return _apply(call, self.array, _index(self.index), *map(_operand, args), **kwargs)

  call.__name__ = method.__name__ = name
  return method


@dataclasses.dataclass(frozen=True)
class _Indexed:
  """`x.at[index]`."""

  array: Any
  index: Any

  get, set, apply = map(_update, ("get", "set", "apply"))
  add, subtract, multiply, divide = map(_update, ("add", "subtract", "multiply", "divide"))
  power, min, max = map(_update, ("power", "min", "max"))


@dataclasses.dataclass(frozen=True)
class _At:
  array: Any

  def __getitem__(self, index: Any) -> _Indexed:
    return _Indexed(self.array, index)


@functools.lru_cache(_CACHE_SIZE)
def _resharder(using: Any, spec: jax.P) -> Callable[[Any], Any]:
  def reshard(x: Any) -> Any:
    return x

  return using(reshard, out_specs=spec)


def reshard(x: Any, spec: jax.P) -> Any:
  """`x` under another spec of its own mesh."""
  return _resharder(partitioner, spec)(x)


class Operations:
  """The part of `UnevenArray` that computes."""

  __slots__ = ()
  __array_priority__ = 100  # NumPy's operators then defer to the reflected ones here.
  __hash__ = None  # type: ignore[assignment]

  def _check_not_deleted(self) -> None:
    raise NotImplementedError

  __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
  __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
  __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)  # type: ignore[assignment]
  __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
  __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
  __add__, __radd__ = _both(operator.add)
  __sub__, __rsub__ = _both(operator.sub)
  __mul__, __rmul__ = _both(operator.mul)
  __truediv__, __rtruediv__ = _both(operator.truediv)
  __floordiv__, __rfloordiv__ = _both(operator.floordiv)
  __mod__, __rmod__ = _both(operator.mod)
  __divmod__, __rdivmod__ = _both(divmod)
  __pow__, __rpow__ = _both(operator.pow)
  __matmul__, __rmatmul__ = _both(operator.matmul)
  __and__, __rand__ = _both(operator.and_)
  __or__, __ror__ = _both(operator.or_)
  __xor__, __rxor__ = _both(operator.xor)
  __lshift__, __rlshift__ = _both(operator.lshift)
  __rshift__, __rrshift__ = _both(operator.rshift)
  __round__ = _method("__round__")

  T, mT, real, imag = map(_property, ("T", "mT", "real", "imag"))

  astype, view, copy, clip, round = map(_method, ("astype", "view", "copy", "clip", "round"))
  conj, conjugate, dot, take = map(_method, ("conj", "conjugate", "dot", "take"))
  reshape, ravel, flatten, squeeze = map(_method, ("reshape", "ravel", "flatten", "squeeze"))
  transpose, swapaxes, diagonal = map(_method, ("transpose", "swapaxes", "diagonal"))
  sum, prod, mean, var, std, trace = map(_method, ("sum", "prod", "mean", "var", "std", "trace"))
  min, max, ptp, all, any = map(_method, ("min", "max", "ptp", "all", "any"))
  argmin, argmax, cumsum, cumprod = map(_method, ("argmin", "argmax", "cumsum", "cumprod"))
  sort, argsort, argpartition = map(_method, ("sort", "argsort", "argpartition"))
  searchsorted, _repeat, _compress = map(_method, ("searchsorted", "repeat", "compress"))

  def repeat(self, repeats: Any, *args: Any, **kwargs: Any) -> Any:
    return self._repeat(repeats if type(repeats) is int else _constant(repeats), *args, **kwargs)

  def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
    return self._compress(_constant(condition), *args, **kwargs)

  def nonzero(self, **options: Any) -> tuple[jax.Array, ...]:
    return reshard(self, jax.P()).nonzero(**options)

  @property
  def at(self) -> _At:
    """As `jax.Array.at`."""
    return _At(self)

  def __getitem__(self, index: Any) -> Any:
    return _apply(operator.getitem, self, _index(index))

  def __setitem__(self, index: Any, value: Any) -> None:
    raise TypeError("an UnevenArray is immutable: for `x[i] = y`, write `x = x.at[i].set(y)`")

  def __contains__(self, value: Any) -> bool:
    return _is_operand(value) and bool((self == value).any())
