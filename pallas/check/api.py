"""`smalti.check`: finds a function's kernels, and puts each through every check for its chip."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from smalti.pallas import chips
from smalti.pallas.check import arguments, calls, jax_lowering, verdict
from smalti.pallas.integration import activation
from smalti.pallas.report.check_report import Report
from smalti.pallas.report.diagnostics import Diagnostic, Place
from smalti.pallas.report.explanation import Explanation

DEFAULT_CHIP = "tpu-v5e"


def check(fn: Callable[..., Any], /, *args: Any, chip: str = DEFAULT_CHIP, **kwargs: Any) -> Report:
  """Tells whether `chip` would take each kernel that `fn` calls. Nothing runs.

  Args:
    fn: a function that JAX can trace. Meanwhile, CPU devices appear to be `chip`.
    *args: its arguments. A `jax.ShapeDtypeStruct` may stand for any array, and shardings count.
      What is neither reaches `fn` as it is.
    chip: one of those that `smalti info` lists.
    **kwargs: more arguments.

  Returns:
    A report, with `ok`, `diagnostics` and `kernels`. It prints as text, shows in a notebook, and
    has `to_json()` and `to_html()`.
  """
  target = real_chip(chip)
  bound = arguments.Bound(fn, args, kwargs)
  found: list[calls.Call] = []
  failures, caller = [], inspect.currentframe().f_back  # type: ignore[union-attr]
  here = Place(caller.f_code.co_filename, caller.f_lineno) if caller else Place()
  with as_if_on(target):
    code = "trace"
    try:
      traced = bound.trace()
      code = "jax-lowering"
      calls.find(traced, target, found.append)
    except Exception as error:
      failures.append(jax_lowering.diagnostic(error, code, target, here))
  return check_calls(found, target, failures)


def real_chip(name: str) -> chips.Chip:
  if (chip := chips.lookup(name)) is None:
    raise ValueError(f"A check needs a chip to check for: one of {', '.join(chips.CHIPS)}.")
  return chip


def check_calls(
  found: Iterable[calls.Call], chip: chips.Chip, failures: Iterable[Diagnostic] = ()
) -> Report:
  """A kernel that is called many times on the same shapes is reported once."""
  with as_if_on(chip):
    distinct = calls.distinct(found)
    kernels = [verdict.of(c, chip, functools.partial(_explain, c, chip)) for c in distinct]
  return Report(chip.name, kernels, [*failures, *(d for k in kernels for d in k.diagnostics)])


@contextlib.contextmanager
def as_if_on(chip: chips.Chip) -> Iterator[None]:
  """The CPU stands in even on a machine with an accelerator, which may be of another kind."""
  with activation.enabled(chip.name), jax.default_device(jax.local_devices(backend="cpu")[0]):
    yield


def _explain(call: calls.Call, chip: chips.Chip) -> Explanation:
  with as_if_on(chip):
    return verdict.explained(call, chip)
