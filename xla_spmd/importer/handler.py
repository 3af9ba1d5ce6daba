"""The table of handlers: functions that add an equation to the graph themselves.

They serve the equations that no rule can describe, which hold others or state shardings.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jax.extend.core import JaxprEqn

from smalti.xla_spmd.importer.graph import Atom, Node

if TYPE_CHECKING:
  from smalti.xla_spmd.importer.importer import Importer

Handler = Callable[["Importer", JaxprEqn, list[Atom]], Sequence[Atom]]

HANDLERS: dict[str, Handler] = {}

# The primitive that a partitioned function becomes under a JAX transformation.
PARTITIONED_CALL = "smalti_partition"


def handles(*names: str) -> Callable[[Handler], Handler]:
  def decorate(handler: Handler) -> Handler:
    HANDLERS.update(dict.fromkeys(names, handler))
    return handler

  return decorate


def results_of(edges: Sequence[Node]) -> list[Atom]:
  return [edge.results[0] for edge in edges]
