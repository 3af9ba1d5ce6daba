"""Times one workload and its peers in turns, so that a change in the machine's load hits all."""

import contextlib
import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

import smalti
from smalti.cli.bench import catalog, interpreters, peak, workload
from smalti.cli.bench.results import ONE_THREAD, SMALTI, XLA, Result, Timing
from smalti.jaxlib_ext import call
from smalti.jaxlib_ext.system import cores

_LIBRARIES = {"torch": "PyTorch", "numpy": "OpenBLAS"}
_PEAK = "peak"
_TURN_SECONDS = 0.1  # A quick function is called again until its turn is over.
_SETTLE_SECONDS = 0.1  # Thread pools spin for a while after their work, which would slow the next.

Contender = Callable[[], Any]


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
  """A limit on each kernel's threads is not enough: XLA runs independent kernels side by side."""
  call.set_max_threads(1)
  try:
    with cores.confined_to_one():
      yield
  finally:
    call.set_max_threads(None)


def _conditions(peer: str) -> contextlib.AbstractContextManager[None]:
  """What a contender is both checked and timed under."""
  return _on_one_core() if peer == ONE_THREAD else contextlib.nullcontext()


def best_times(
  contenders: Mapping[str, Contender], rounds: int, progress: Callable[[str], None] = lambda _: None
) -> dict[str, float]:
  """The shortest call of each contender, which must have been warmed up."""
  best = dict.fromkeys(contenders, np.inf)
  for round in range(rounds):
    progress(f"round {round + 1} of {rounds}")
    for name, run in contenders.items():
      time.sleep(_SETTLE_SECONDS)
      with _conditions(name):
        end = time.perf_counter() + _TURN_SECONDS
        while (began := time.perf_counter()) < end:
          run()
          best[name] = min(best[name], time.perf_counter() - began)
  return best


def jitted(function: Callable[..., Any], *args: Any) -> Contender:
  compiled = jax.jit(function)
  return lambda: jax.block_until_ready(compiled(*args))


def _has_openblas() -> bool:
  return "openblas" in np.show_config("dicts")["Build Dependencies"]["blas"]["name"]


def _libraries(job: workload.Workload) -> Iterator[tuple[str, Contender]]:
  for name, function in job.libraries.items():
    if _has_openblas() if name == "numpy" else importlib.util.find_spec(name):
      module = importlib.import_module(name)
      arrays = [np.array(x) if name == "numpy" else module.from_dlpack(x).clone() for x in job.args]
      yield _LIBRARIES[name], functools.partial(function, module, *arrays)


def _as_numpy(x: Any) -> Any:
  return x.detach().float().numpy() if hasattr(x, "detach") else x


def measure(
  name: str, scale: int, rounds: int, interpreter_limit: float, progress: Callable[[str], None]
) -> Result:
  entry = catalog.WORKLOADS[name]
  progress("compiling")
  with smalti.enabled(entry.chip):
    job = entry.build(scale)
    ours = jitted(job.kernel, *job.args)
    contenders: dict[str, Contender] = {
      SMALTI: ours,
      ONE_THREAD: ours,
      XLA: jitted(job.plain, *job.args),
      **dict(_libraries(job)),
    }
    want = contenders[XLA]()
    errors = {}
    for peer, run in contenders.items():
      with _conditions(peer):
        errors[peer] = workload.error(jax.tree.map(_as_numpy, run()), want)
    del want
    contenders[_PEAK], operations = _multiply_adds()
    seconds = best_times(contenders, rounds, progress)
  timings = {peer: Timing(seconds[peer], error) for peer, error in errors.items()}
  for peer in interpreters.NAMES if interpreter_limit else ():
    progress(peer)
    timings[peer] = Timing(**interpreters.run(name, scale, peer, interpreter_limit))
  for peer, timing in timings.items():
    if timing.error is not None and timing.error > job.tolerance:
      timings[peer] = dataclasses.replace(timing, note="wrong")
  return Result(name, job.flops, operations / seconds[_PEAK], timings)


_multiply_adds = functools.cache(peak.multiply_adds)
