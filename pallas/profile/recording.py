"""Notes each call of a kernel that a running program makes. This is the inside of `smalti profile`.

Each kernel is compiled with a callback beside it, which is given the operands that steer it.
"""

import collections
import contextlib
import dataclasses
import random
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from smalti.mosaic.ir import errors
from smalti.pallas.check import calls
from smalti.pallas.compat import programs
from smalti.pallas.frontend import avals
from smalti.pallas.integration import observers, settings
from smalti.pallas.profile import api, kernels, program, sites, summary, values, xla
from smalti.pallas.profile.model import Model
from smalti.pallas.profile.sites import Launch
from smalti.pallas.report.profile_report import Profile

_LEFT_OUT = "What XLA does around the kernels that ran takes no time. `smalti.profile` counts it."


@dataclasses.dataclass
class _Calls:
  """Of one kernel: how many there were, and a uniform sample of their scalars."""

  devices: int  # Each of which reports every call.
  unknown: Mapping[int, str]
  count: int = 0
  sample: list[dict[int, np.ndarray]] = dataclasses.field(default_factory=list)

  def add(self, scalars: dict[int, np.ndarray], chooser: random.Random) -> None:
    self.count += 1
    if len(self.sample) < sites.MAX_SAMPLES:
      self.sample.append(scalars)
    elif (slot := chooser.randrange(self.count)) < sites.MAX_SAMPLES:
      self.sample[slot] = scalars


class Recorder:
  def __init__(self, chip: str, *, overrides: bool) -> None:
    """Unless `chip` overrides it, the virtual chip of the first kernel is the one for all."""
    self._model, self._is_settled = api.model_of(chip), overrides
    self._kernels = kernels.Cache(self._model.chip)
    self._calls: dict[kernels.Kernel, _Calls] = {}
    self._traced: list[program.Program] = []
    self._failures: list[str] = []
    self._lock, self._chooser = threading.Lock(), random.Random(0)

  @contextlib.contextmanager
  def recording(self) -> Iterator[None]:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # So that no call is still to come.
    with (
      observers.added(observers.OF_CALLS, self._lowered),
      observers.added(observers.OF_SHAPES, self._shapes_asked),
    ):
      yield
      # A call on several devices returns early all the same. One that fails has still been made.
      with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()

  @contextlib.contextmanager
  def _attempt(self) -> Iterator[None]:
    """A kernel that cannot be timed does not stop the program."""
    try:
      yield
    except (ValueError, errors.UnsupportedError) as error:
      self._failures.append(str(error))

  def _settled(self) -> Model:
    own = getattr(settings.current(), "chip", None)
    if not self._is_settled and own:
      self._model = api.model_of(own.name)
      self._kernels = kernels.Cache(own)
    self._is_settled = True
    return self._model

  def _shapes_asked(self, traced: Any) -> None:
    if calls.has_kernels(traced):
      with self._attempt():
        jaxpr = programs.jaxpr_of(traced)
        arguments = [values.unknown(x, "an argument of `jax.eval_shape`") for x in jaxpr.in_avals]
        self._traced.append(program.of(jaxpr, arguments, self._settled().chip))

  def _lowered(self, ctx: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> None:
    with self._attempt():
      self._settled()
      call = calls.Call.of(ctx, params)
      kernel = self._kernels.lower(call)
      passed = [i for i in kernel.steering if not avals.is_semaphore(call.in_avals[i].dtype)]
      unknown = {i: "another kernel" for i in kernel.steering if i not in passed}
      devices = call.devices.size if call.devices.manual_axes else 1
      own = self._calls.setdefault(kernel, _Calls(devices, unknown))

      def note(*arrays: Any) -> None:
        with self._lock:
          own.add(dict(zip(passed, map(np.array, arrays))), self._chooser)

      _emit_callback(ctx, note, [(operands[i], call.in_avals[i]) for i in passed])

  def profile(self) -> tuple[Profile, list[str]]:
    """Of all that was recorded, and why any kernel is missing from it."""
    launches: dict[Hashable, list[Launch]] = collections.defaultdict(list)
    operations: list[xla.Operation] = []
    assumptions = [_LEFT_OUT] * bool(self._calls)
    for kernel, own in self._calls.items():
      each = own.count / own.devices / max(1, len(own.sample))
      found = sites.merged([Launch(kernel, each, scalars, own.unknown) for scalars in own.sample])
      if not found:
        found = [Launch(kernel, 1, {}, dict.fromkeys(kernel.steering, "a call that was not made"))]
        assumptions.append(f"{kernel.place}: `{kernel.name}` runs once. It was only compiled.")
      elif len(found) > 1 and own.count > len(own.sample):
        assumptions.append(sites.sampling(kernel, own.count // own.devices))
      launches[kernel] += found
    for traced in self._traced:
      operations += traced.operations
      assumptions += traced.assumptions
      for launch in traced.launches:
        launches[launch.kernel].append(launch)
    whole = summary.of(program.Program([], operations, assumptions), self._model)
    for own_launches in launches.values():
      with self._attempt():
        part = summary.of(program.Program(own_launches, [], whole.assumptions), self._model)
        timed = [*whole.kernels, *part.kernels]
        whole = dataclasses.replace(whole, kernels=timed, assumptions=part.assumptions)
    return whole, list(dict.fromkeys(self._failures))


def _emit_callback(
  ctx: Any, callback: Callable[..., None], typed: Sequence[tuple[Any, Any]]
) -> None:
  def call(*arrays: Any) -> list[Any]:
    jax.debug.callback(callback, *arrays)
    return []

  types = [jax.core.ShapedArray(aval.shape, aval.dtype) for _, aval in typed]
  own = ctx.replace(avals_in=types, avals_out=[], tokens_in=mlir.TokenSet(), tokens_out=None)
  mlir.lower_fun(call)(own, *(operand for operand, _ in typed))
