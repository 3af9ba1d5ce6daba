"""Kernels that ran on real chips, with their times, from the autotuning results in tokamax.

The authors of tokamax (https://github.com/openxla/tokamax, Apache-2.0) measured these, and ship
them in their package. This reads them from there: Smalti has no copy. A time is that of the whole
function on the device, with the configuration that won their search.

Tracing a kernel takes far longer than timing it, so each is traced once and kept on disk.
"""

import dataclasses
import functools
import importlib
import os
import pathlib
import pickle
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import smalti
from smalti.pallas import chips
from smalti.pallas.profile import api, program, tuning

_LOSS = "linear_softmax_cross_entropy_loss.pallas_mosaic_tpu"
# By platform and name: the class, below `tokamax._src.ops`.
OPS = {
  "tpu": {
    "attention": "attention.pallas_mosaic_tpu.PallasMosaicTpuFlashAttention",
    "cross_entropy": f"{_LOSS}.PallasMosaicTpuLinearSoftmaxCrossEntropyLoss",
    "ragged_dot": "ragged_dot.pallas_mosaic_tpu.PallasMosaicTpuRaggedDot",
    "attention_vjp": "attention.pallas_mosaic_tpu_vjp.PallasMosaicTpuFlashAttentionVjp",
    "cross_entropy_vjp": f"{_LOSS}.PallasMosaicTpuLinearSoftmaxCrossEntropyLossVjp",
    "ragged_dot_v2": "ragged_dot.pallas_mosaic_tpu_v2.PallasMosaicTpuV2RaggedDot",
    "splash": "splash_attention.pallas_mosaic_tpu.PallasMosaicTpuSplashAttention",
  },
  "gpu": {
    "attention": "attention.pallas_mosaic_gpu.PallasMosaicGpuFlashAttention",
    "attention_vjp": "attention.pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp",
    "gated_linear_unit": "gated_linear_unit.pallas_mosaic_gpu.PallasMosaicGpuGatedLinearUnit",
    "ragged_dot": "ragged_dot.pallas_mosaic_gpu.PallasMosaicGpuRaggedDot",
  },
}
# No constant is ever fitted to the others: they tell whether the model is general.
FITTED = {"tpu": ("attention", "cross_entropy", "ragged_dot"), "gpu": ("attention",)}
CHIPS = ("tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x", "h100", "b200")

# Delete it after a change to the frontend or the tile IR.
CACHE = pathlib.Path(
  os.environ.get("TIMINGS_CACHE") or pathlib.Path.home() / ".cache/smalti/timings"
)


@dataclasses.dataclass(frozen=True)
class Timing:
  chip: str
  op: str
  number: int  # Among the op's problems on the chip.
  seconds: float
  config: str

  def __str__(self) -> str:
    return f"{self.chip}/{self.op}/{self.number}"


@dataclasses.dataclass(frozen=True)
class Traced:
  program: program.Program | None  # None if it does not trace.
  error: str
  cpu_seconds: float  # That it took.
  config: str = ""


def ops(chip: str) -> list[str]:
  return list(OPS[chips.CHIPS[chip].platform])


def is_fitted(chip: str, op: str) -> bool:
  return op in FITTED[chips.CHIPS[chip].platform]


def cached(name: str, make: Callable[[], Any]) -> Any:
  file = CACHE / f"{name}.pickle"
  sys.setrecursionlimit(max(sys.getrecursionlimit(), 20_000))  # Operations refer to each other.
  if not file.exists():
    content = pickle.dumps(make())
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
      partial.write(content)
    os.replace(partial.name, file)
  return pickle.loads(file.read_bytes())


@functools.cache
def _problems(chip: str, name: str) -> tuple[Any, list[tuple[Any, Any]]]:
  """The op, and for each problem its arguments and its timings by configuration."""
  module, _, kind = OPS[chips.CHIPS[chip].platform][name].rpartition(".")
  with smalti.enabled(chip):
    op = getattr(importlib.import_module(f"tokamax._src.ops.{module}"), kind)()
    results = op.get_autotuning_cache(chips.CHIPS[chip].device_kind)
    return op, [(dict(key), timed.prune_errors()) for key, timed in results.items()]


def every(chip: str, op: str) -> list[Timing]:
  """In a fixed random order, so that the first few are a fair sample."""

  def read() -> Iterator[Timing]:
    for number, (_, timed) in enumerate(_problems(chip, op)[1]):
      if timed:
        config, data = min(timed.items(), key=lambda item: item[1].median_evaluation_time_ms)
        yield Timing(chip, op, number, data.median_evaluation_time_ms / 1e3, repr(config))

  found = cached(f"{chip}/{op}/index", lambda: list(read()))
  return random.Random(0).sample(found, len(found))


def problem(timing: Timing) -> tuple[Any, dict[str, Any], Any]:
  """Its op, arguments and winning configuration."""
  op, problems = _problems(timing.chip, timing.op)
  arguments, timed = problems[timing.number]
  return op, arguments, min(timed, key=lambda config: timed[config].median_evaluation_time_ms)


def function(timing: Timing, config: Any = None) -> tuple[Callable[..., Any], list[Any]]:
  """What was timed, or the same with another configuration. Group sizes alone are concrete."""
  from tokamax._src import benchmarking

  op, arguments, winner = problem(timing)
  op = op.replace(config=config or winner)
  with smalti.enabled(timing.chip):
    bound = op.bind(**arguments)
    fn, arrays = benchmarking.standardize_function(op, *bound.args, kwargs=bound.kwargs, seed=None)
  return fn, [
    x if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays
  ]


def trace(timing: Timing, rival: Any = None) -> Traced:
  """A rival has not run on the chip, so it is checked first, as `smalti.tune` would check it."""
  chip, config = chips.CHIPS[timing.chip], repr(rival or problem(timing)[2])
  began, traced = time.process_time(), None
  try:
    fn, arrays = function(timing, rival)
    bound = api.Bound(fn, [arrays], {})
    if not (error := tuning.objections(bound, chip)[0] if rival else ""):
      traced = bound.program(chip)
  except Exception as failure:  # Some entries are older than their kernel's source.
    error = f"{type(failure).__name__}: {failure}"
  return Traced(traced, error[:500], time.process_time() - began, config)


def traced(timing: Timing) -> Traced:
  return cached(str(timing), lambda: trace(timing))


def rivals(timing: Timing, count: int) -> list[Traced]:
  """A fixed random sample of the other configurations that tokamax would try for the problem."""

  def listed() -> list[Any]:
    op, arguments, winner = problem(timing)
    with smalti.enabled(timing.chip):
      others = sorted(op.bind(**arguments).autotuning_configs - {winner}, key=repr)
    return random.Random(timing.number).sample(others, len(others))

  def rival(index: int) -> Traced:
    return cached(f"{timing}-{index}", lambda: trace(timing, listed()[index]))

  return list(map(rival, range(min(count, cached(f"{timing}-rivals", lambda: len(listed()))))))
