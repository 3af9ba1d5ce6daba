"""Calls to the host, which must happen once and see whole arrays."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.device.collectives import Group
from smalti.xla_spmd.rules.rule import Operation, Rule, Site, register, replicated

HOST_CALLS = ("debug_callback", "debug_print", "io_callback", "pure_callback")


def once(replicas: Group, call: Callable[[], list[Any]], types: list[Any]) -> list[jax.Array]:
  """Runs `call` on the first of `replicas`, and gives them all its results, which have `types`."""
  if replicas.size == 1:
    return call()
  results = lax.cond(
    replicas.index() == 0, call, lambda: [elements.zeros(x.shape, x.dtype) for x in types]
  )
  return [replicas.broadcast(y) for y in results]


@register(*HOST_CALLS)
def _on_first_device(op: Operation) -> Rule:
  def lower(site: Site, *xs: Any) -> list[Any]:
    return once(site.all_devices, lambda: site.bind(*xs), list(op.results))

  return replicated(op, "the host needs whole arrays", lower)
