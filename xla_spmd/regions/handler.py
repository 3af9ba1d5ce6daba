"""The table from primitive to handler: a function that adds an equation to the graph itself."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jax.extend.core import JaxprEqn

from smalti.xla_spmd.graph import Atom, Node

if TYPE_CHECKING:
  from smalti.xla_spmd.importer import Importer

type Handler = Callable[["Importer", JaxprEqn, list[Atom]], Sequence[Atom]]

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
