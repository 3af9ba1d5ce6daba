"""Reaches the GMEM and semaphores of other devices."""

import math
from typing import Any

import jax

from smalti.pallas.frontend import peers, refs
from smalti.pallas.frontend.gpu.threads import axis_names
from smalti.pallas.frontend.lowering import Context


def on_peer(ctx: Context, ref: refs.Ref, device_id: Any, id_type: Any) -> refs.Ref:
  return ref.rebased(peers.address(ctx, device_id, id_type))


def on_each(ctx: Context, ref: refs.Ref, axes: Any) -> list[refs.Ref]:
  """`ref` on each device that differs from this one at most along `axes`, in row-major order."""
  names, sizes = axis_names(axes), jax.sharding.get_abstract_mesh().shape
  count = math.prod(sizes.get(name, 1) for name in names)
  return [on_peer(ctx, ref, {names: ctx.b.index(i)}, None) for i in range(count)]
