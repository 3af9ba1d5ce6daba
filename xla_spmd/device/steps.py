"""Runs one step of a plan on one device: a collective, an exchange of intervals or a mask."""

import jax
import numpy as np
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.device.collectives import Group
from smalti.xla_spmd.planner import _planner
from smalti.xla_spmd.planner._planner import StepKind


def run(
  step: _planner.Step,
  x: jax.Array,
  plan: _planner.Plan,
  mesh: jax.sharding.AbstractMesh,
  whole_shape: tuple[int, ...],
) -> jax.Array:
  target = plan.buffer(step.target)
  shape = tuple(target.shape)
  if 0 in shape or x.size == 0:
    return elements.zeros(shape, x.dtype)
  group = Group(mesh, tuple(step.axes))
  dim = step.dim

  def on_data(x: jax.Array) -> jax.Array:
    match step.kind:
      case StepKind.EXCHANGE:
        exchange = _concatenate_rounds if step.exchange.aligned else _place_rounds
        return exchange(x, step.exchange.rounds, group, dim, shape[dim])
      case StepKind.PERMUTE:
        source = plan.buffer(step.source).sharding
        return group.permute(x, _planner.permute_pairs(mesh.axis_sizes, source, target.sharding))
      case StepKind.ALL_TO_ALL:
        return lax.all_to_all(x, group.names, step.to_dim, dim, tiled=True)
      case StepKind.REDUCE_SCATTER:
        return group.reduce_scatter(x, dim, step.reduction)
      case StepKind.ALL_REDUCE:
        return group.all_reduce(x, step.reduction)
      case StepKind.ALL_GATHER:
        return lax.all_gather(x, group.names, axis=dim, tiled=True)
      case StepKind.BROADCAST:
        return group.broadcast(x)
      case StepKind.MASK:
        start = group.index() * step.stride + step.offset
        value = elements.fill_value(step.fill, x.dtype)
        return elements.mask(x, dim, start, whole_shape[dim], value)

  return elements.on_data(on_data, x)


def _pad(x: jax.Array, dim: int, low: int, high: int) -> jax.Array:
  if not low and not high:
    return x
  config = [(int(low), int(high), 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
  return lax.pad(x, np.zeros((), x.dtype), config)


def _blank(x: jax.Array, dim: int, length: int) -> jax.Array:
  return elements.zeros((*x.shape[:dim], int(length), *x.shape[dim + 1 :]), x.dtype)


def _take(x: jax.Array, dim: int, start: jax.Array, length: int) -> jax.Array:
  return lax.dynamic_slice_in_dim(x, start, length, dim, allow_negative_indices=False)


def _send(x: jax.Array, round_: _planner.Round, group: Group) -> jax.Array:
  return x if round_.local else group.permute(x, [(p[0], p[1]) for p in round_.pieces])


def _concatenate_rounds(
  x: jax.Array, rounds: list[_planner.Round], group: Group, dim: int, length: int
) -> jax.Array:
  """An aligned exchange: every device takes and puts its pieces at the same places."""
  parts, filled = [], 0
  for round_ in rounds:
    if round_.target > filled:
      parts.append(_blank(x, dim, round_.target - filled))
    part = lax.slice_in_dim(x, round_.source, round_.source + round_.width, axis=dim)
    parts.append(_send(part, round_, group))
    filled = round_.target + round_.width
  if filled < length:
    parts.append(_blank(x, dim, length - filled))
  return lax.concatenate(parts, dim)


def _place_rounds(
  x: jax.Array, rounds: list[_planner.Round], group: Group, dim: int, length: int
) -> jax.Array:
  """Each device looks up where its pieces come from and where they go."""

  def table(devices: np.ndarray, values: np.ndarray) -> np.ndarray:
    entries = np.zeros(group.size, np.int64)
    entries[devices] = values
    return entries

  if rounds[0].local:  # Moving the whole buffer puts its largest piece in place.
    _, receiver, source, target, _ = np.array(rounds[0].pieces).T
    starts = table(receiver, source - target)
    low = max(0, -starts.min())
    padded = _pad(x, dim, low, max(0, starts.max() + length - x.shape[dim]))
    window, rounds = _take(padded, dim, group.lookup(starts + low), length), rounds[1:]
  else:
    window = _blank(x, dim, length)

  for round_ in rounds:
    sender, receiver, source, target, count = np.array(round_.pieces).T
    width = round_.width
    # All send `width` elements and all write as many, so a short piece has some to either side.
    sent_from = np.minimum(source, x.shape[dim] - width)
    written_at = np.minimum(target, length - width)
    part = _send(_take(x, dim, group.lookup(table(sender, sent_from)), width), round_, group)
    lead = target - written_at
    slip = table(receiver, source - sent_from - lead)
    if slip.any():
      low = max(0, -slip.min())
      part = _take(_pad(part, dim, low, max(0, slip.max())), dim, group.lookup(slip + low), width)
    at = group.lookup(table(receiver, written_at))
    first, size = group.lookup(table(receiver, lead)), group.lookup(table(receiver, count))
    part = elements.mask(part, dim, -first, size, _take(window, dim, at, width))
    window = lax.dynamic_update_slice_in_dim(window, part, at, dim, allow_negative_indices=False)
  return window
