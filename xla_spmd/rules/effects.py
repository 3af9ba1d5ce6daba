"""Calls to the host, which must happen once and see whole arrays."""

from typing import Any

from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.rules.rule import Operation, Rule, Site, register, replicated


@register("debug_callback", "debug_print", "io_callback", "pure_callback")
def _on_first_device(op: Operation) -> Rule:
  def lower(site: Site, *xs: Any) -> list[Any]:
    all_devices = site.all_devices
    if all_devices.size == 1:
      return site.bind(*xs)
    results = lax.cond(
      all_devices.index() == 0,
      lambda: site.bind(*xs),
      lambda: [elements.zeros(aval.shape, aval.dtype) for aval in op.results],
    )
    return [all_devices.broadcast(y) for y in results]

  return replicated(op, "the host needs whole arrays", lower)
