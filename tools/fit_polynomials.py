"""Prints the polynomial coefficients of mosaic/cpu/llvm/transcendentals.py, lowest power first."""

import math
from collections.abc import Callable

import numpy as np

Curve = Callable[[np.ndarray], np.ndarray]

_erf, _erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
_LN2 = math.log(2)


def _minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
  """Lawson's iteration: least squares, reweighted towards the worst points."""
  weights = np.ones(len(values))
  for _ in range(60):
    root = np.sqrt(weights)
    solution = np.linalg.lstsq(basis * root[:, None], values * root, rcond=None)[0]
    weights *= np.abs(basis @ solution - values) + 1e-30
    weights /= weights.sum()
  return solution


def fit(
  name: str, f: Curve, weight: Curve, low: float, high: float, terms: int, dtype: type = np.float32
) -> None:
  """Minimises max |weight * (f - polynomial)|, refitting after each coefficient is rounded."""
  x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(600) + 0.5) / 600)
  basis, residual = np.vander(x, terms, increasing=True) * weight(x)[:, None], f(x) * weight(x)
  coefficients = []
  for i in range(terms):
    coefficients.append(dtype(_minimax(basis[:, i:], residual)[0]))
    residual = residual - basis[:, i] * coefficients[-1]
  print(f"_{name} = ({', '.join(map(str, coefficients))})  # {np.abs(residual).max():.1e}")


def _of_square(f: Curve) -> Curve:
  return lambda s: f(np.sqrt(s))


def main() -> None:
  # Only the last half binade before overflow reaches past 1/2, so that part weighs less.
  def exp2_weight(r: np.ndarray) -> np.ndarray:
    return r / np.exp2(r) * np.where((r > 0.501) & (r < 0.99), 0.15, 1)

  def scaled_erfc(t: np.ndarray) -> np.ndarray:
    x = 2 / t - 2
    return _erfc(x) * np.exp(x * x) / t

  half, quarter = 0.501 * _LN2, (0.501 * math.pi / 2) ** 2
  low, high = math.sqrt(0.5) - 1, math.sqrt(2) - 1
  fit("EXP", lambda r: np.expm1(r) / r, lambda r: exp2_weight(r / _LN2), -half, _LN2, 6)
  fit("EXP2", lambda r: np.expm1(r * _LN2) / r, exp2_weight, -0.5, 1, 6)
  fit("EXPM1", lambda r: (np.expm1(r) - r) / r**2, lambda r: r**2 / np.expm1(r), -half, half, 5)
  fit("LOG", lambda f: (np.log1p(f) - f) / f**2, lambda f: f**2 / np.log1p(f), low, high, 9)
  fit("SIN", _of_square(lambda r: (np.sin(r) - r) / r**3), lambda s: s, 1e-4, quarter, 3)
  fit("COS", _of_square(lambda r: (np.cos(r) - 1) / r**2), lambda s: s, 1e-4, quarter, 4)
  fit("ATAN", _of_square(lambda r: (np.arctan(r) - r) / r**3), lambda s: s, 1e-4, 1, 8)
  fit("ERF_SMALL", _of_square(lambda r: _erf(r) / r - 1), np.ones_like, 0, 1, 7)
  fit("ERF_LARGE", lambda u: np.log2(_erfc(u + 1)), lambda u: _erfc(u + 1), 0, 3, 7)
  fit("ERFC", lambda u: scaled_erfc(u + 0.5), lambda u: 1 / scaled_erfc(u + 0.5), -0.34, 0.5, 10)
  fit("WIDE_EXP2", lambda r: np.expm1(r * _LN2) / r, lambda r: r, -0.5, 0.5, 7, np.float64)
  log2_ratio = _of_square(lambda z: 2 * np.arctanh(z) / z / _LN2)
  fit("WIDE_LOG2", log2_ratio, np.ones_like, 0, (high / (high + 2)) ** 2, 5, np.float64)


if __name__ == "__main__":
  main()
