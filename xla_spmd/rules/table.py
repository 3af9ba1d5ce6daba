"""The table from primitive to sharding rule. Importing a family of rules enters it."""

from smalti.xla_spmd.rules import (  # noqa: F401
  custom_partitioning,
  effects,
  elementwise,
  fourier,
  indexing,
  intervals,
  ordering,
  randomness,
  reductions,
  rule,
  scatter,
  shapes,
  windows,
)


def look_up(op: rule.Operation) -> rule.Rule | rule.Expansion:
  function = rule.RULES.get(op.name)
  return function(op) if function else rule.replicated(op, "it has no sharding rule")
