"""`smalti.profile`: the time that a function would take on a chip."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from smalti.pallas import chips
from smalti.pallas.check import api as check
from smalti.pallas.check import arguments
from smalti.pallas.compat import programs
from smalti.pallas.profile import gpu_model, program, summary, tpu_model, values
from smalti.pallas.profile.model import Model
from smalti.pallas.report.check_report import Report
from smalti.pallas.report.profile_report import Profile


def profile(
  fn: Callable[..., Any], *args: Any, chip: str = check.DEFAULT_CHIP, **kwargs: Any
) -> Profile:
  """Predicts the time of `fn(*args, **kwargs)` on `chip`. No arithmetic on tiles runs.

  Args:
    fn: a function that JAX can trace. Meanwhile, CPU devices appear to be `chip`.
    *args: its arguments. A `jax.ShapeDtypeStruct` may stand for any array, but pass the values of
      those that decide the work, such as lengths and group sizes. What is neither reaches `fn` as
      it is.
    chip: one of those that `smalti info` lists.
    **kwargs: more arguments.

  Returns:
    A profile, with `seconds`, `kernels` and `assumptions`. It prints as text, and has `to_json()`,
    `to_html()` and `to_trace()`.
  """
  model = model_of(chip)
  return summary.of(Bound(fn, args, kwargs).program(model.chip), model)


def model_of(name: str, constants: Mapping[str, float] | None = None) -> Model:
  chip = chips.lookup(name)
  if chip is None:
    raise ValueError(f"A profile needs a chip: one of {', '.join(chips.CHIPS)}.")
  return (tpu_model if chip.platform == "tpu" else gpu_model).Model(chip, constants)


class Bound(arguments.Bound):
  """A function with its arguments, as one of the arrays among them."""

  def program(self, chip: chips.Chip) -> program.Program:
    with check.as_if_on(chip):
      jaxpr = programs.jaxpr_of(self.trace()) if self.is_partitioned else None
      # A partitioned function may trace more than the arrays, such as Python's numbers.
      if jaxpr is None or len(jaxpr.in_avals) != len(self.arrays):
        jaxpr = programs.jaxpr_of(self.function.trace(*self.arrays.values()))
      typed = zip(self.arrays.items(), jaxpr.in_avals, strict=True)
      return program.of(jaxpr, [_value(x, aval, path) for (path, x), aval in typed], chip)

  def check(self, chip: chips.Chip) -> Report:
    """As `smalti.check`. What it traces serves `program` too."""
    if self.is_partitioned:
      return check.check(self._call.func, *self._call.args, chip=chip.name, **self._call.keywords)
    return check.check(self.function, *self.arrays.values(), chip=chip.name)

  @property
  def is_partitioned(self) -> bool:
    """Then it reads its arguments' shardings, which an outer `jit` would hide."""
    return hasattr(self._call.func, "plan") and isinstance(self._call.func, jax.stages.Wrapped)


def _value(x: Any, aval: Any, path: Sequence[Any]) -> values.Value:
  if isinstance(x, (jax.Array, np.ndarray)) and not isinstance(x, jax.core.Tracer):
    return values.given(x, aval)
  name = f"{'kwargs' if path[0].idx else 'args'}{jax.tree_util.keystr(tuple(path[1:]))}"
  return values.unknown(aval, f"the abstract argument `{name}`")
