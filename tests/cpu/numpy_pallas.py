"""As much of Pallas as random kernels use, written in NumPy: the fuzzer's reference.

Floats hold whole numbers, infinities and NaNs, so that no order of summation and no fused multiply
and add can change a result. A kernel whose numbers outgrow that raises `Inexact`.

Memory that nothing has written holds poison while `MEMORY.is_tpu`, and zeros otherwise.
"""

import builtins
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np

_EXACT_BELOW = 1 << 22
MEMORY = types.SimpleNamespace(is_tpu=False)


class Inexact(Exception):
  """More than one result would be right."""


def _is_float(dtype):
  return jnp.issubdtype(dtype, jnp.floating)


def _magnitudes(x):
  return np.nan_to_num(np.abs(np.asarray(x, np.float64)), nan=0, posinf=0)


def exact(x):
  if _is_float(x.dtype) and _magnitudes(x).max(initial=0) >= _EXACT_BELOW:
    raise Inexact
  return x


def _junk(shape, dtype):
  dtype = np.dtype(dtype)
  poison = np.nan if _is_float(dtype) else dtype.kind == "b" or np.iinfo(dtype).max
  return np.full(shape, poison if MEMORY.is_tpu else 0, dtype)


def _overhangs(index, shape):
  spans = [(i, n) for i, n in zip(index, shape) if isinstance(i, slice) and i.step]
  return any(i.start < 0 or i.stop > n for i, n in spans)


class Ref:
  """Some elements of a flat buffer, by their positions in it."""

  def __init__(self, buffer, positions):
    self.buffer, self.positions = buffer, np.asarray(positions)
    self.shape, self.dtype = self.positions.shape, buffer.dtype

  @staticmethod
  def holding(array):
    return Ref(array.flatten(), np.arange(array.size).reshape(array.shape))

  @property
  def at(self):
    return _Indexer(self)

  def reshape(self, shape):
    return Ref(self.buffer, self.positions.reshape(shape))

  def transpose(self, order):
    return Ref(self.buffer, self.positions.transpose(order))

  def __getitem__(self, index):
    spans = index if isinstance(index, tuple) else (index,)
    if not _overhangs(spans, self.shape):
      return self.buffer[self.positions[index]]
    grown = np.pad(self.positions, [(n, n) for n in self.shape], constant_values=-1)
    window = grown[tuple(slice(i.start + n, i.stop + n) for i, n in zip(spans, self.shape))]
    return np.append(self.buffer, _junk(1, self.dtype))[window]

  def __setitem__(self, index, x):
    assert (x.shape, x.dtype) == (self.positions[index].shape, self.buffer.dtype)
    self.buffer[self.positions[index]] = exact(x)


class _Indexer:
  def __init__(self, ref):
    self.ref = ref

  def __getitem__(self, index):
    return Ref(self.ref.buffer, self.ref.positions[index])


class _Window:
  """The block of an array that a kernel sees: a copy, which is replaced when its index changes.

  A TPU does not fetch an output's block.
  """

  def __init__(self, array, spec, is_output):
    self.array, self.is_output, self.index = array, is_output, None
    self.is_fetched = not (is_output and MEMORY.is_tpu)
    self.sizes, self.index_map = spec or (array.shape, lambda *_: [0] * array.ndim)

  def move(self, *args):
    index = tuple(map(int, self.index_map(*args)))
    if index != self.index:
      self.flush()
      self.index = index
      where = [i if n is None else slice(i * n, i * n + n) for i, n in zip(index, self.sizes)]
      self.part = self.array[*where, ...]
      self.ref = Ref.holding(_junk([n for n in self.sizes if n], self.array.dtype))
      self.inside = tuple(map(slice, self.part.shape))
      if self.is_fetched:
        self.ref[self.inside] = self.part
    return self.ref

  def flush(self):
    if self.is_output and self.index is not None:
      self.part[...] = self.ref[self.inside]


def _pallas_call(kernel, out_shape, grid_spec, input_output_aliases, interpret):
  def call(scalars, *inputs):
    outputs = [_junk(out.shape, out.dtype) for out in out_shape]
    for i, j in input_output_aliases.items():
      outputs[j] = inputs[i - 1].copy()
    windows = [_Window(x, spec, False) for x, spec in zip(inputs, grid_spec.in_specs)]
    windows += [_Window(x, spec, True) for x, spec in zip(outputs, grid_spec.out_specs)]
    scratch = [Ref.holding(_junk(*s)) for s in grid_spec.scratch_shapes]
    for ids in itertools.product(*(np.arange(n, dtype=np.int32) for n in grid_spec.grid)):
      _pl.program_id = ids.__getitem__
      kernel(scalars, *(w.move(*ids, scalars) for w in windows), *scratch)
    for window in windows:
      window.flush()
    return outputs

  return call


def _swap(ref, index, x):
  old, ref[index] = ref[index], x
  return old


def _masked_store(ref, x, mask):
  ref[...] = np.where(mask, x, ref[...])


def _convert(x, dtype):
  x = np.asarray(x)
  if _is_float(x.dtype) and jnp.issubdtype(dtype, jnp.integer):
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(exact(x).astype(np.float64), nan=0, posinf=np.inf, neginf=-np.inf)
    whole = np.clip(np.nan_to_num(wide, posinf=0, neginf=0), limits.min, limits.max).astype(dtype)
    ends = np.array([limits.min, limits.max], dtype)
    return np.where(np.isinf(wide), ends[(wide > 0).astype(int)], whole)
  return x.astype(np.float64).astype(dtype) if _is_float(x.dtype) else x.astype(dtype)


def _summed(function, dtype, *xs):
  """`function` adds up products of `xs`."""
  if not _is_float(dtype):
    return np.asarray(function(*(x.astype(np.int64) for x in xs))).astype(dtype)
  exact(function(*map(_magnitudes, xs)))
  return np.asarray(function(*(x.astype(np.float64) for x in xs))).astype(dtype)


def _dot_general(lhs, rhs, dimension_numbers, preferred_element_type):
  (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
  left, right = list(range(lhs.ndim)), list(range(lhs.ndim, lhs.ndim + rhs.ndim))
  for i, j in zip(lhs_summed + lhs_batch, rhs_summed + rhs_batch):
    right[j] = i
  out = [*lhs_batch, *(d for d in left + right if (d in left) != (d in right))]

  def product(a, b):
    return np.einsum(a, left, b, right, out, optimize=True)

  return _summed(product, preferred_element_type, lhs, rhs)


def _dynamic_slice(x, starts, sizes):
  starts = [min(int(i), n - size) for i, n, size in zip(starts, x.shape, sizes)]
  return x[tuple(slice(i, i + size) for i, size in zip(starts, sizes))]


def _dynamic_update_slice(x, part, starts):
  x = np.array(x)
  _dynamic_slice(x, starts, part.shape)[...] = part
  return x


def _while_loop(test, body, carry):
  while test(carry):
    carry = tuple(map(exact, body(carry)))
  return carry


def _scan(body, carry, xs, reverse=False):
  rows = {}
  for i in sorted(range(len(xs)), reverse=reverse):
    carry, rows[i] = body(carry, xs[i])
    carry = tuple(map(exact, carry))
  return carry, np.stack([rows[i] for i in range(len(xs))])


def _fori_loop(start, stop, body, carry, unroll=None):
  for i in np.arange(start, stop, dtype=np.int32):
    carry = tuple(map(exact, body(i, carry)))
  return carry


def _widened(function):
  """NumPy's loops for the narrow floats of `ml_dtypes` do not all propagate NaN."""

  def call(x, *args, **kwargs):
    if not _is_float(x.dtype):
      return function(x, *args, **kwargs)
    result = function(x.astype(np.float64), *args, **kwargs)
    return result.astype(x.dtype) if _is_float(result.dtype) else result

  return call


class _Numpy(types.SimpleNamespace):
  def __getattr__(self, name):
    return getattr(np, name)


_pl = types.SimpleNamespace(
  ANY=None,
  BlockSpec=lambda *spec, memory_space=None: spec,
  ds=lambda start, size, stride=1: slice(start, start + (size - 1) * stride + 1, stride),
  pallas_call=_pallas_call,
  run_scoped=lambda body, *shapes: body(*(Ref.holding(_junk(*s)) for s in shapes)),
  when=lambda condition: lambda body: body() if condition else None,
)

# What stands for each module that a random kernel uses.
MODULES = {
  "__builtins__": builtins,
  "jax": types.SimpleNamespace(
    ShapeDtypeStruct=jax.ShapeDtypeStruct, ref=types.SimpleNamespace(swap=_swap)
  ),
  "jnp": _Numpy(
    multiply=lambda x, y: exact(np.multiply(x, y)),
    sum=lambda x, dtype, **how: _summed(lambda x: np.sum(x, **how), dtype, x),
    **{
      name: _widened(getattr(np, name))
      for name in ("max", "min", "maximum", "minimum", "argmax", "argmin", "exp", "tanh", "round")
    },
  ),
  "lax": types.SimpleNamespace(
    broadcasted_iota=lambda dtype, shape, dim: np.indices(shape, dtype)[dim],
    cond=lambda condition, then, otherwise: then() if condition else otherwise(),
    convert_element_type=_convert,
    dot_general=_dot_general,
    dynamic_slice=_dynamic_slice,
    dynamic_update_slice=_dynamic_update_slice,
    fori_loop=_fori_loop,
    scan=_scan,
    switch=lambda index, branches: branches[min(max(int(index), 0), len(branches) - 1)](),
    while_loop=_while_loop,
  ),
  "pl": _pl,
  "pltpu": types.SimpleNamespace(
    PrefetchScalarGridSpec=types.SimpleNamespace,
    VMEM=lambda shape, dtype: (shape, dtype),
    store=_masked_store,
    sync_copy=lambda source, target: _swap(target, ..., source[...]),
  ),
}
