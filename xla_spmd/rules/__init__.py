"""Sharding rules, one family to a module. Importing this package fills `rule.RULES`."""

from smalti.xla_spmd.kernels import pallas_call
from smalti.xla_spmd.rules import (
  effects,
  elementwise,
  indexing,
  intervals,
  ordering,
  randomness,
  reductions,
  scatter,
  shapes,
  windows,
)

__all__ = [
  "effects",
  "elementwise",
  "indexing",
  "intervals",
  "ordering",
  "pallas_call",
  "randomness",
  "reductions",
  "scatter",
  "shapes",
  "windows",
]
