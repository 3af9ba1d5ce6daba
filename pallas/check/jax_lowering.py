"""Runs JAX's own lowering of one kernel for a chip, and words its errors as diagnostics."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core
from jax.interpreters import mlir

from smalti.pallas.check import calls, places
from smalti.pallas.chips import Chip
from smalti.pallas.frontend import avals
from smalti.pallas.report.diagnostics import Diagnostic, Place

_BOILERPLATE = re.compile(
  r"Pallas encountered an internal verification error\.|Error details:|"
  r"Please (file|report) an? (bug|issue)[^\n]*?https://\S+|See (details at )?https://\S+[^\n]*"
)
# The first pattern that an error matches gives its hint.
_HINTS = (
  (
    r"Unimplemented primitive.*: (\w+)",
    r"Write `\1` with other operations, or outside the kernel.",
  ),
  (r"rank >= 1", "Pass a scalar as shape (1,), with `memory_space=pltpu.SMEM`."),
  (r"memory space ANY", "Drop the BlockSpec's shape and index map, and copy with `ref.at[...]`."),
  (r"store scalars to VMEM", "Keep scalars in `pltpu.SMEM`, or store an array of shape (1, 1)."),
  (r"scalars (from|to) SMEM", "Index down to one element, or keep the array in VMEM."),
  (r"only allowed on VMEM", "Copy the window to VMEM first: `pltpu.sync_copy(ref.at[...], buf)`."),
  (r"[Oo]ut of bound", "Keep the slice within the ref, whose shape is the block's."),
  (r"int indexing|[Gg]ather", "Index with scalars and `pl.ds`, in a loop if need be."),
  (r"power of 2", "Round each size up to a power of two, and mask the excess."),
  (r"cast|dtype|64.bit|float32|integers", "Convert to float32 or int32 first, with `astype`."),
)


def lower(call: calls.Call, chip: Chip) -> Any:
  """A program that does nothing but launch the kernel, as a `jax.stages.Lowered`."""

  def launch(*operands: jax.Array) -> Any:
    given = iter(operands)
    placed = [_operand(given, aval) for aval in call.in_avals]
    return call.primitive.bind(*placed, **{**call.params, "interpret": False, "debug": False})

  function, mesh, sharding = launch, call.devices, None
  if mesh.manual_axes:
    mesh = mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))
    function = jax.shard_map(
      launch, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    sharding = jax.NamedSharding(mesh, jax.P())
  arguments = filter(_is_in_hbm, call.in_avals)
  types = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in arguments]
  with jax.enable_x64(call.x64), jax.sharding.use_abstract_mesh(mesh), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):  # `print_layout` prints while it is lowered.
      traced = jax.jit(function).trace(*types)
      return traced.lower(lowering_platforms=(calls.lowering_platform(chip),))


def _is_in_hbm(aval: avals.Aval) -> bool:
  return avals.memory_space(aval) in ("device", "default", "any", "hbm")


def _operand(arguments: Iterator[jax.Array], aval: avals.Aval) -> jax.Array:
  if not _is_in_hbm(aval):
    return _handed_over_p.bind(aval=aval)
  if avals.memory_space(aval) != "hbm":
    return next(arguments)
  from jax.experimental.pallas import tpu

  return tpu.with_memory_space_constraint(next(arguments), aval.memory_space)


def stands_alone(call: calls.Call) -> bool:
  """Whether `lower` gives a real program: none can take or return a semaphore, or VMEM."""
  return all(map(_is_in_hbm, (*call.in_avals, *call.out_avals)))


# Stands for what an earlier kernel would have left on the chip.
_handed_over_p = jax.extend.core.Primitive("smalti_handed_over")
_handed_over_p.def_abstract_eval(lambda *, aval: aval)
mlir.register_lowering(_handed_over_p, calls.placeholder)


def summary(text: str, most: int = 600) -> str:
  """An error's text on one line, less its requests for bug reports."""
  text = " ".join(_BOILERPLATE.sub("", text).split())
  return text if len(text) <= most else f"{text[:most]}..."


def diagnostic(error: Exception, code: str, otherwise: Place) -> Diagnostic:
  # MLIR's own text starts with the whole stack of the operation, which would crowd out the rest.
  causes = [cause.message for cause in getattr(error, "error_diagnostics", ())]
  text = summary("; ".join(causes) or str(error))
  hint = "Change this line as the message says; on the chip, JAX raises the same error."
  for pattern, advice in _HINTS:
    if found := re.search(pattern, text):
      hint = found.expand(advice)
      break
  place = places.of_error(error) or otherwise
  return Diagnostic("error", code, f"{type(error).__name__}: {text}".rstrip(": "), place, hint)
