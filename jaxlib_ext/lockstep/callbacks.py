"""Makes JAX's host callbacks share the fate of a program's kernels.

One that raises would take its device out of the program, and the others would wait for it. One
that ran after a kernel's error would be given poison, and might save it.
"""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from smalti.jaxlib_ext.lockstep import emit
from smalti.jaxlib_ext.runtime import _runtime

Callback = Callable[..., Sequence[Any]]


def guard(op: ir.Operation, place: emit.Place, callbacks: list[Callback]) -> None:
  """Passes the execution's id to the call `op`, and wraps its entry in `callbacks`."""
  attributes: dict[str, Any] = {name: op.attributes[name] for name in op.attributes}
  index = ir.IntegerAttr(ir.DictAttr(attributes["mhlo.backend_config"])["index"]).value
  if getattr(callbacks[index], "func", None) is not _run:  # Several calls may share one.
    results = [_shape_and_dtype(result.type) for result in op.results]
    callbacks[index] = functools.partial(_run, callbacks[index], results)
  layout = ir.DenseIntElementsAttr.get(np.zeros(1, np.int64), type=ir.IndexType.get())
  attributes["operand_layouts"] = ir.ArrayAttr.get([*attributes["operand_layouts"], layout])
  operands = [*op.operands, emit.execution_id(place)]
  guarded = ir.Operation.create(op.name, op.results.types, operands, attributes)
  for old, new in zip(op.results, guarded.results):
    old.replace_all_uses_with(new)
  op.erase()


def _run(
  callback: Callback, results: Sequence[tuple[Sequence[int], Any] | None], *operands: Any
) -> Sequence[Any]:
  execution = operands[-1].tobytes()
  if not _runtime.execution_has_failed(execution):
    try:
      return callback(*operands[:-1])
    except BaseException:
      _runtime.fail_execution(execution, f"a callback has raised:\n{traceback.format_exc()}")
  # A token is passed on.
  return tuple(operands[0] if result is None else np.zeros(*result) for result in results)


def _shape_and_dtype(type: ir.Type) -> tuple[Sequence[int], Any] | None:
  if not isinstance(type, ir.RankedTensorType):
    return None
  scalars = [x for x in vars(jnp).values() if isinstance(x, jnp.float32.__class__)]
  dtype = next(x.dtype for x in scalars if mlir.dtype_to_ir_type(x.dtype) == type.element_type)
  return type.shape, dtype
