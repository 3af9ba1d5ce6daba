"""Equations that no rule can describe: they hold other equations, or state shardings.

Importing this package fills `HANDLERS`.
"""

from smalti.xla_spmd.regions import calls, control_flow, shardings
from smalti.xla_spmd.regions.handler import HANDLERS, PARTITIONED_CALL

__all__ = ["HANDLERS", "PARTITIONED_CALL", "calls", "control_flow", "shardings"]
