"""Calls to the host, which must happen once and see whole arrays."""

from typing import Any

from jax import lax

from smalti.xla_spmd import elements
from smalti.xla_spmd.rule import Operation, Rule, Site, register, replicated


@register("debug_callback", "debug_print", "io_callback", "pure_callback")
def _on_first_device(op: Operation) -> Rule:
  def lower(site: Site, *xs: Any) -> list[Any]:
    everyone = site.everyone
    if everyone.size == 1:
      return site.bind(*xs)
    results = lax.cond(
      everyone.index() == 0,
      lambda: site.bind(*xs),
      lambda: [elements.zeros(aval.shape, aval.dtype) for aval in op.results],
    )
    return [everyone.broadcast(y) for y in results]

  return replicated(op, "the host needs whole arrays", lower)
