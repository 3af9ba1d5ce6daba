"""What a kernel and its refs are called in messages, and where its author defined it."""

from typing import Any

from smalti.mosaic.ir import errors
from smalti.pallas.frontend import locations

_NAMELESS = (None, "", "anonymous")  # The last is `plgpu.kernel`'s word for a partial or an object.


def of_kernel(jaxpr: Any, given: str | None) -> tuple[str, errors.Location]:
  """`given` is the `name` of the call."""
  name, place = _of_function(hidden_body(jaxpr) or jaxpr)
  return name if given in _NAMELESS else str(given), place


def hidden_body(jaxpr: Any) -> Any | None:
  """The author's function, if JAX has wrapped it in a `run_scoped`, as `plgpu.kernel` does."""
  is_scope = [eqn.primitive.name for eqn in jaxpr.eqns] == ["run_scoped"]
  is_wrapper = is_scope and locations.is_library(_of_function(jaxpr)[1].file)
  return jaxpr.eqns[0].params["jaxpr"] if is_wrapper else None


def _of_function(jaxpr: Any) -> tuple[str, errors.Location]:
  place = locations.of_function(jaxpr)
  if place == errors.UNKNOWN:
    # JAX records nothing of a callable object, but its method is on each equation's stack.
    for traceback in filter(None, (eqn.source_info.traceback for eqn in jaxpr.eqns)):
      for code in reversed(traceback.raw_frames()[0]):
        if code.co_name == "__call__" and not locations.is_library(code.co_filename):
          owner = code.co_qualname.removesuffix(".__call__").rpartition(".")[2]
          return owner, errors.Location(code.co_filename, code.co_firstlineno)
  return jaxpr.debug_info.func_name, place


def of_refs(jaxpr: Any) -> list[str]:
  """What the author calls each argument of `jaxpr`."""
  names = jaxpr.debug_info.arg_names or ()
  count = len(jaxpr.invars)
  return [(names[i] if len(names) == count else "") or f"ref {i}" for i in range(count)]


def of_grid_refs(jaxpr: Any, mapping: Any) -> list[str]:
  """As `of_refs`, but refs that the kernel takes as `*args`, or leaves unnamed, go by role."""
  counts = {
    "prefetched scalar": mapping.num_index_operands,
    "input": mapping.num_inputs,
    "output": mapping.num_outputs,
    "scratch": len(jaxpr.invars),
  }
  roles = [f"{role} {i}" for role, count in counts.items() for i in range(count)]
  names = of_refs(jaxpr)
  rest, bracket, _ = names[-1].partition("[") if names else ("", "", "")
  anonymous = ("ref ", f"{rest}[") if bracket else "ref "
  return [role if name.startswith(anonymous) else name for name, role in zip(names, roles)]
