"""The operations on vectors that a TPU generation has no instructions for."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from smalti.pallas.check import tiles
from smalti.pallas.check.scalars import Scalar
from smalti.pallas.check.walk import Body, Step
from smalti.pallas.chips import Chip
from smalti.pallas.report.diagnostics import Diagnostic, severity

_MOVES = ("get", "swap", "masked_load", "convert_element_type")
# The constant operands with which the compiler folds an operation away.
_FOLDED_WITH = {"add": {0}, "sub": {0}, "mul": {0, 1}, "div": {1}}
_ARITHMETIC = ("add", "add_any", "sub", "mul", "neg", "abs", "addupdate")
_ON_FLOATS = (
  *("div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"),
  *("reduce_sum", "reduce_max", "reduce_min"),
  *("exp", "exp2", "log", "log1p", "tanh", "logistic", "sin", "cos", "sqrt", "rsqrt"),
  *("pow", "floor", "ceil"),
)


def diagnose(body: Body, chip: Chip) -> Iterator[Diagnostic]:
  yield from _wide_values(body, chip)
  for step in body.steps:
    types = [v.aval for v in (*step.eqn.invars, *step.eqn.outvars)]
    if not types or not all(hasattr(t, "dtype") and tiles.is_plain(t.dtype) for t in types):
      continue
    if step.name == "reshape":
      yield from _reshape(step, types[0], types[-1])
    if step.name == "gather":
      yield from _gather(step, types[0], chip)
    if fault := _dot(step, chip) if step.name == "dot_general" else _vector(step, types, chip):
      message, hint = fault
      yield Diagnostic(severity(step.is_reached), "dtype", message, step.place, hint)


def _is_float(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.floating)


def _is_wide(aval: Any) -> bool:
  dtype = getattr(aval, "dtype", None)
  return getattr(dtype, "name", "") in ("float64", "int64", "uint64")


def _wide_values(body: Body, chip: Chip) -> Iterator[Diagnostic]:
  """Where each comes from. A 64-bit scalar or constant is often narrowed before it is a vector."""
  hint = "Use 32-bit types: under `jax_enable_x64`, name the `dtype` of each array that you make."
  has_vectors = False
  for step in body.steps:
    results = [v.aval for v in step.eqn.outvars if _is_wide(v.aval) and v.aval.shape]
    is_source = not any(
      _is_wide(v.aval) and v.aval.shape and isinstance(x, Scalar)
      for v, x in zip(step.eqn.invars, step.operands)
    )
    is_constant = step.operands and all(
      isinstance(x, Scalar) and (x.value is not None or x.vague) for x in step.operands
    )
    if results and is_source and not is_constant:
      message = f"{chip} has no vectors of {results[0].dtype.name}."
      yield Diagnostic(severity(step.is_reached), "dtype", message, step.place, hint)
      has_vectors = True
  for ref in (ref for ref in body.arguments if _is_wide(ref.aval) and not has_vectors):
    message = f"`{ref.name}` holds {ref.aval.dtype.name}, which no kernel on {chip} can take."
    yield Diagnostic("error", "dtype", message, ref.place, hint)


def _gather(step: Step, source: Any, chip: Chip) -> Iterator[Diagnostic]:
  """The instruction picks within one register. What the compiler makes of more is unconfirmed."""
  axes = step.params["dimension_numbers"].start_index_map
  if len(axes) != 1 or axes[0] < source.ndim - 2:  # JAX refuses it.
    return
  is_along_lanes = axes[0] == source.ndim - 1
  size, most = source.shape[axes[0]], tiles.LANES
  if not is_along_lanes:
    most = chip.sublanes * tiles.packing(source.dtype)
  if size > most:
    message = (
      f"This gathers along {size} {'lanes' if is_along_lanes else 'rows'}, and a register has "
      f"{most}. The compiler may refuse it."
    )
    hint = f"Gather from each slice of {most}, and choose among the results with `jnp.where`."
    yield Diagnostic("warning", "gather", message, step.place, hint)
  elif not is_along_lanes and chip.generation < 5:
    message = f"The compiler may refuse a gather along rows on {chip}."
    yield Diagnostic("warning", "gather", message, step.place, "Transpose, and gather along lanes.")


def _vector(step: Step, types: list[Any], chip: Chip) -> tuple[str, str] | None:
  if not types[-1].shape:
    return None
  if step.name in _MOVES and types[-1].dtype == "float16":
    return f"{chip} has no vectors of float16.", "Use `jnp.bfloat16`, or float32, throughout."
  dtype = types[-1].dtype if step.name == "iota" else types[0].dtype
  constants = [x.value for x in step.operands if isinstance(x, Scalar) and x.value is not None]
  is_constant = len(constants) == len(step.operands) > 0
  is_folded = is_constant or _FOLDED_WITH.get(step.name, set()).intersection(constants)
  if is_folded or not _lacks(step.name, dtype, chip):
    return None
  wide = "float32" if _is_float(dtype) else "int32"
  hint = f"Compute it in {wide}: `x.astype(jnp.{wide})` before, `.astype(jnp.{dtype.name})` after."
  return f"{chip} has no `{step.name}` on vectors of {dtype.name}.", hint


def _lacks(name: str, dtype: Any, chip: Chip) -> bool:
  bits = tiles.bits(dtype)
  if _is_float(dtype):
    return name in (*_ARITHMETIC, *_ON_FLOATS) if bits <= 8 else (name, bits) == ("rem", 16)
  if name in ("div", "rem"):
    is_signed = jnp.issubdtype(dtype, jnp.signedinteger)
    return bits < 32 if is_signed else bits == 8 and chip.generation < 6
  if name in ("shift_left", "shift_right_logical"):
    return bits < 16 and chip.generation < 5
  least = 16 if name in _ARITHMETIC else {"max": 32, "min": 32, "iota": 8}.get(name, 0)
  return bits < least


def _dot(step: Step, chip: Chip) -> tuple[str, str] | None:
  lhs, rhs, out = (v.aval.dtype for v in (*step.eqn.invars, *step.eqn.outvars))
  if step.eqn.outvars[0].aval.shape[-1:] in ((), (1,)):  # This becomes a multiply and a sum.
    return None
  product = f"{chip} cannot multiply matrices of {lhs.name} and {rhs.name}"
  if tiles.bits(out) < 32:
    wide = "float32" if _is_float(out) else "int32"
    hint = f"Pass `preferred_element_type=jnp.{wide}`, and convert the result."
    return f"{product} into {out.name}: it accumulates in 32 bits.", hint
  if chip.generation < 5 and (not _is_float(lhs) or tiles.bits(lhs) <= 8):
    return f"{product}: that takes v5e or later.", "Convert both with `.astype(jnp.bfloat16)`."
  if not _is_float(lhs) and not _is_float(rhs) and tiles.bits(lhs) > 8:
    return f"{product}.", "Convert both with `.astype(jnp.float32)`, or to int8 if they fit."
  if chip.generation < 7 and _is_float(lhs) != _is_float(out):
    fitting = "float32" if _is_float(lhs) else "int32"
    return f"{product} into {out.name}.", f"Pass `preferred_element_type=jnp.{fitting}`."
  if lhs == rhs == jnp.bfloat16 and "HIGHEST" in str(step.params["precision"]):
    return f"{product} at the highest precision.", "Drop `precision`, or convert both to float32."
  return None


def _reshape(step: Step, old: Any, new: Any) -> Iterator[Diagnostic]:
  """The compiler has a pattern for many reshapes and no general way, so this only warns."""
  before, after = ([n for n in t.shape if n != 1][-1:] for t in (old, new))
  is_split = old.shape[:-1] == new.shape[: old.ndim - 1] and old.ndim > 1
  if before != after and not is_split and all(n % tiles.LANES for n in (*before, *after)):
    message = f"The compiler may have no way to reshape {old.shape} to {new.shape}."
    hint = f"Reshape outside the kernel, or pad the last dimension to a multiple of {tiles.LANES}."
    yield Diagnostic("warning", "reshape", message, step.place, hint)
