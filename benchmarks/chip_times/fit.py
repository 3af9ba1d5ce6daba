"""Fits a chip's constants to the timings of the ops that are set aside for that, and saves them.

It is least squares on the logarithm of the time, made robust to outliers, with each op weighted
alike and a weak pull towards each constant's default.
"""

import argparse
import dataclasses
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize

from smalti.benchmarks.chip_times import cases, timings
from smalti.pallas.profile import api

_OUTLIER = 0.1  # A larger error counts linearly.
_PULL = 0.1  # A constant that is e times its default costs as much as this error on one timing.
_ROUNDS, _STEPS = 2, 5
# The solver runs only the beginning of each skeleton, and scales that to the whole as it last was.
_JUMPS = {"tpu": 1500, "gpu": 25_000}


def fit(chip: str, by_op: Sequence[Sequence[cases.Case]]) -> dict[str, float]:
  fields = dataclasses.fields(api.model_of(chip).Constants)
  jumps = _JUMPS[api.model_of(chip).chip.platform]
  names, defaults = [f.name for f in fields], np.array([f.default for f in fields])
  bounds = np.log(np.array([f.metadata["bounds"] for f in fields]).T / defaults)
  every = [case for own in by_op for case in own]
  weights = np.array([len(every) / len(by_op) / len(own) for own in by_op for _ in own])
  measured = np.array([case.timing.seconds for case in every])

  def constants(x: np.ndarray) -> dict[str, float]:
    return dict(zip(names, map(float, defaults * np.exp(x))))

  def residuals(x: np.ndarray, scales: Sequence[np.ndarray]) -> np.ndarray:
    model = api.model_of(chip, constants(x))
    times = [
      c.seconds(model, [*(scale * c.inside(model, jumps))]) for c, scale in zip(every, scales)
    ]
    errors = np.log(times / measured)
    robust = errors * np.sqrt(2 / (1 + np.hypot(1, errors / _OUTLIER)))
    return np.concatenate([np.sqrt(weights) * robust, _PULL * x])

  x = np.clip(np.zeros(len(names)), *bounds)
  for _ in range(_ROUNDS):
    model = api.model_of(chip, constants(x))
    scales = [np.divide(case.inside(model), case.inside(model, jumps)) for case in every]

    def slopes(x: np.ndarray, scales: Sequence[np.ndarray]) -> np.ndarray:
      return optimize.approx_fprime(x, residuals, 0.02, scales)

    x = optimize.least_squares(residuals, x, slopes, bounds, max_nfev=_STEPS, args=(scales,)).x
  return {name: float(f"{value:.3g}") for name, value in constants(x).items()}


def save(chip: str, changes: Mapping[str, Any]) -> None:
  """Into the source tree, where the model reads it."""
  file = pathlib.Path(api.__file__).resolve().with_name(api.model_of(chip).FIT)
  content = json.loads(file.read_text(encoding="utf-8"))
  content[chip] = {**content.get(chip, {}), **changes}
  file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("chips", nargs="*", default=timings.CHIPS)
  parser.add_argument("--sample", type=int, default=24, help="timings of each op on each chip")
  options = parser.parse_args()
  for chip in options.chips:
    ops = [op for op in timings.ops(chip) if timings.is_fitted(chip, op)]
    samples = [cases.sample(api.model_of(chip), op, options.sample)[0] for op in ops]
    if any(samples):
      constants = fit(chip, list(filter(None, samples)))
      save(chip, {"constants": constants})
      print(chip, constants)


if __name__ == "__main__":
  main()
