"""Runs JAX's own lowering of one kernel for a chip, and words its errors as diagnostics."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from smalti.pallas.check import calls, placeholders, places
from smalti.pallas.chips import Chip
from smalti.pallas.frontend import avals
from smalti.pallas.report.diagnostics import Diagnostic, Place

_BOILERPLATE = re.compile(
  r"Pallas encountered an internal verification error\.|Error details:|"
  r"Please (file|report) an? (bug|issue)[^\n]*?https://\S+|See (details at )?https://\S+[^\n]*"
)
# The first pattern that an error matches gives its hint: on any chip, or on one platform's.
_HINTS = (
  (
    None,
    r"Unimplemented primitive[^:]*: (\w+)",
    r"Write `\1` with other operations, or outside the kernel.",
  ),
  (
    None,
    r"cannot be automatically partitioned|requires all mesh axes to be Manual",
    "Call the kernel in a `jax.shard_map` over every axis of the mesh, or in `smalti.partition`.",
  ),
  (None, r"[Oo]ut of bound", "Keep the slice within the ref, whose shape is the block's."),
  ("tpu", r"rank >= 1", "Pass a scalar as shape (1,), with `memory_space=pltpu.SMEM`."),
  (
    "tpu",
    r"memory space ANY",
    "Drop the BlockSpec's shape and index map, and copy with `ref.at[...]`.",
  ),
  (
    "tpu",
    r"store scalars to VMEM",
    "Keep scalars in `pltpu.SMEM`, or store an array of shape (1, 1).",
  ),
  ("tpu", r"scalars (from|to) SMEM", "Index down to one element, or keep the array in VMEM."),
  (
    "tpu",
    r"only allowed on VMEM",
    "Copy the window to VMEM first: `pltpu.sync_copy(ref.at[...], buf)`.",
  ),
  ("tpu", r"int indexing|\b[Gg]athers?\b", "Index with scalars and `pl.ds`, in a loop if need be."),
  (
    "tpu",
    r"Unsupported cast|64.bit types|[Oo]nly (float32|32.bit)|over .*integers",
    "Convert to float32 or int32 first, with `astype`.",
  ),
  (
    "gpu",
    r"size is a power of 2|shape must be a power of 2",
    "Round each size up to a power of two, and mask the excess.",
  ),
  (
    "gpu",
    r"number of elements that is a multiple of 128",
    "A warpgroup's 128 threads share an array evenly. Pad it, or work on its elements as scalars.",
  ),
  (
    "gpu",
    r"Failed to infer a possible set of layouts. This should",
    "Look for `plgpu.layout_cast`s that disagree, and for shapes that do not fill their layout.",
  ),
)
_NO_HINT = "Change the code as the message says; on the chip, JAX raises the same error."


def lower(call: calls.Call, chip: Chip) -> Any:
  """A program that does nothing but launch the kernel, as a `jax.stages.Lowered`."""

  def launch(*operands: jax.Array) -> Any:
    given = iter(operands)
    placed = [_operand(given, aval) for aval in call.in_avals]
    return call.primitive.bind(*placed, **{**call.params, "interpret": False, "debug": False})

  function, mesh, sharding = launch, call.devices, None
  if mesh.manual_axes or mesh.size > 1:
    mesh = mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))
    sharding = jax.NamedSharding(mesh, jax.P())
  if manual := frozenset(call.devices.manual_axes):
    specs: dict[str, Any] = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": False}
    function = jax.shard_map(launch, mesh=mesh, axis_names=manual, **specs)
  arguments = [(aval.shape, aval.dtype) for aval in call.in_avals if _is_in_hbm(aval)]
  # Only an argument brings devices, or the value of a symbolic size, into a program.
  symbols = [n for aval in call.out_avals for n in aval.shape if jax.export.is_symbolic_dim(n)]
  if symbols or not call.is_per_device:
    arguments.append((tuple(symbols), "int8"))
  types = [jax.ShapeDtypeStruct(*each, sharding=sharding) for each in arguments]
  with jax.enable_x64(call.x64), jax.sharding.use_abstract_mesh(mesh), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):  # `print_layout` prints while it is lowered.
      traced = jax.jit(function, keep_unused=True).trace(*types)
      return traced.lower(lowering_platforms=(calls.lowering_platform(chip),))


def _is_in_hbm(aval: avals.Aval) -> bool:
  return avals.memory_space(aval) in ("device", "default", "any", "hbm")


def _operand(arguments: Iterator[jax.Array], aval: avals.Aval) -> jax.Array:
  if not _is_in_hbm(aval):
    return placeholders.value(aval)  # What an earlier kernel would have left on the chip.
  if avals.memory_space(aval) != "hbm":
    return next(arguments)
  from jax.experimental.pallas import tpu

  return tpu.with_memory_space_constraint(next(arguments), aval.memory_space)


def stands_alone(call: calls.Call) -> bool:
  """Whether `lower` gives a real program: none can take or return a semaphore, or VMEM."""
  return all(map(_is_in_hbm, (*call.in_avals, *call.out_avals)))


def summary(text: str, most: int = 600) -> str:
  """An error's text on one line, less its requests for bug reports."""
  text = " ".join(_BOILERPLATE.sub("", text).split())
  return text if len(text) <= most else f"{text[:most]}..."


def hint_for(text: str, chip: Chip) -> str:
  for platform, pattern, advice in _HINTS:
    if platform in (None, chip.platform) and (found := re.search(pattern, text)):
      return found.expand(advice)
  return _NO_HINT


def diagnostic(error: Exception, code: str, chip: Chip, otherwise: Place) -> Diagnostic:
  # MLIR's own text starts with the whole stack of the operation, which would crowd out the rest.
  causes = [cause.message for cause in getattr(error, "error_diagnostics", ())]
  text = summary("; ".join(causes) or str(error))
  hint = hint_for(text, chip)
  place = places.of_error(error) or otherwise
  return Diagnostic("error", code, f"{type(error).__name__}: {text}".rstrip(": "), place, hint)
