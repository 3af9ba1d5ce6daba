"""Ops that slide a window: convolutions and pooling. Neighbours exchange halos."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Fill, Priority, Reduction
from smalti.xla_spmd.rules import edges
from smalti.xla_spmd.rules.rule import (
  Dim,
  Factor,
  Operation,
  Rule,
  Site,
  Split,
  add_factor,
  register,
)


def _ceil_div(a: int, b: int) -> int:
  return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Sliding:
  """Output j reads `extent` positions from `j * stride - low` on, of the dilated operand.

  A step of the factor is `dilation` outputs, so that every shard starts at the same phase of the
  dilation and all can run one program.
  """

  outputs: int
  stride: int = 1
  extent: int = 1
  low: int = 0
  dilation: int = 1

  @property
  def offset(self) -> int:
    return _ceil_div(-self.low, self.dilation)

  @property
  def halo(self) -> int:
    last = (self.extent - 1 - self.stride - self.low) // self.dilation
    return max(0, last - self.offset + 1)

  def factor(self, reduction: Reduction = Reduction.NONE) -> Factor:
    return Factor(_ceil_div(self.outputs, self.dilation), reduction)

  def operand(self, factor: int, fill: Fill = Fill.ANY) -> Dim:
    return Dim(factor, self.stride, self.offset, self.halo, fill=fill)

  def result(self, factor: int) -> Dim:
    return Dim(factor, self.dilation)

  def start(self, split: Split) -> jax.Array:
    """The element of the operand with which this device's window begins."""
    return split.start() * self.stride + self.offset

  def local_padding(self, split: Split) -> tuple[int, int]:
    """What to pad the dilated window with. The second may be negative."""
    low = self.offset * self.dilation + self.low
    held = (split.chunk * self.stride + self.halo - 1) * self.dilation + 1
    read = (split.chunk * self.dilation - 1) * self.stride + self.extent
    return low, read - held - low


def _extent(size: int, dilation: int) -> int:
  return (size - 1) * dilation + 1


def _local_padding(
  slides: Sequence[Sliding], splits: Sequence[Split], padding: Sequence[tuple[int, int]]
) -> tuple[tuple[int, int], ...]:
  return tuple(
    slide.local_padding(split) if split.sharded else whole
    for slide, split, whole in zip(slides, splits, padding)
  )


class _Cuts(NamedTuple):
  """How many elements one shard cuts from each end of its operand, and from its window's end."""

  before: int
  after: int
  taps: int


@register("conv_general_dilated")
def _convolution(op: Operation) -> Rule:
  params = op.params
  lhs, rhs, out = (aval.shape for aval in (*op.operands, *op.results))
  (lhs_batch, lhs_in, *lhs_space), (rhs_out, rhs_in, *rhs_space), out_spec = params[
    "dimension_numbers"
  ]
  out_batch, out_feature, *out_space = out_spec
  tensors: list[list[Dim | None]] = [[None] * len(lhs) for _ in range(3)]
  lhs_dims, rhs_dims, out_dims = tensors
  factors: list[Factor] = []

  slides, summed_taps = [], []
  for n, (l, r, o) in enumerate(zip(lhs_space, rhs_space, out_space)):
    stride, spacing = params["window_strides"][n], params["rhs_dilation"][n]
    low, dilation = params["padding"][n][0], params["lhs_dilation"][n]
    if rhs[r] <= out[o]:
      slide = Sliding(out[o], stride, _extent(rhs[r], spacing), low, dilation)
      out_dims[o] = slide.result(add_factor(factors, slide.factor()))
    else:  # A filter's gradient: the window is the large one, so it and the output swap roles.
      slide = Sliding(rhs[r], spacing, _extent(out[o], stride), low, dilation)
      rhs_dims[r] = slide.result(add_factor(factors, slide.factor(Reduction.SUM)))
      summed_taps.append(n)
    lhs_dims[l] = slide.operand(n, Fill.ZERO)
    slides.append(slide)

  # With groups, features are split between groups only.
  group_count = "batch_group_count" if params["batch_group_count"] > 1 else "feature_group_count"
  groups = params[group_count]
  features = add_factor(factors, Factor(groups if groups > 1 else rhs[rhs_out]))
  rhs_dims[rhs_out] = out_dims[out_feature] = Dim(features, rhs[rhs_out] // factors[features].size)
  if params["batch_group_count"] > 1:
    lhs_dims[lhs_batch] = Dim(features, out[out_batch])
  else:
    lhs_dims[lhs_batch] = out_dims[out_batch] = Dim(add_factor(factors, Factor(out[out_batch])))
  if params["feature_group_count"] > 1:
    lhs_dims[lhs_in] = Dim(features, rhs[rhs_in])
  else:
    summed = add_factor(factors, Factor(rhs[rhs_in], Reduction.SUM))
    lhs_dims[lhs_in] = rhs_dims[rhs_in] = Dim(summed, fill=Fill.ZERO)

  def lower(site: Site, x: Any, w: Any) -> list[Any]:
    changes: dict[str, Any] = {group_count: site.splits[features].chunk if groups > 1 else 1}
    dtype = site.partial_dtype(n for n, f in enumerate(factors) if f.reduction == Reduction.SUM)
    if dtype != op.results[0].dtype:  # A GPU has no narrow convolution with a wide result.
      x, w, changes["preferred_element_type"] = x.astype(dtype), w.astype(dtype), dtype
    # Zeros would turn an infinity into NaN. So taps past the end of the window are cut off. XLA
    # multiplies none of a transposed convolution's own padding, so what stands for that goes too.
    is_transposed = set(params["window_strides"]) == {1} != set(params["lhs_dilation"])
    sharded = [n for n in range(len(slides)) if site.splits[n].sharded]

    def cuts(n: int, shard: int) -> _Cuts | None:
      first, held, taps = shard * site.splits[n].chunk, x.shape[lhs_space[n]], w.shape[rhs_space[n]]
      start = first * slides[n].stride + slides[n].offset
      outside = (
        [max(0, -start), max(0, start + held - lhs[lhs_space[n]])] if is_transposed else [0, 0]
      )
      extra = max(0, (shard + 1) * taps - rhs[rhs_space[n]]) if n in summed_taps else 0
      return _Cuts(outside[0], outside[1], extra) if sum(outside) < held and extra < taps else None

    def convolve(own: Sequence[_Cuts]) -> list[Any]:
      part, taps, padding = x, w, list(_local_padding(slides, site.splits, params["padding"]))
      for n, cut in zip(sharded, own):
        l, r, (low, high), slide = lhs_space[n], rhs_space[n], padding[n], slides[n]
        part = lax.slice_in_dim(part, cut.before, x.shape[l] - cut.after, axis=l)
        taps = lax.slice_in_dim(taps, 0, w.shape[r] - cut.taps, axis=r)
        high += cut.after * slide.dilation - cut.taps * slide.stride
        padding[n] = low + cut.before * slide.dilation, high
      return site.bind(part, taps, padding=tuple(padding), **changes)

    groups_of = [site.splits[n].group for n in sharded]
    cases = [(g, [cuts(n, shard) for shard in range(g.size)]) for n, g in zip(sharded, groups_of)]
    return edges.specialize(site, cases, convolve, [dtype])

  return Rule(factors, tensors, lower, Priority.CONTRACTION)


def _selection_identity(op: Operation) -> Fill:
  return Fill.LOWEST if op.params["select_prim"].name in ("ge", "gt") else Fill.HIGHEST


@register(
  "reduce_window",
  "reduce_window_max",
  "reduce_window_min",
  "reduce_window_sum",
  "select_and_gather_add",
)
def _reduce_window(op: Operation) -> Rule:
  params, shape = op.params, op.operands[0].shape
  slides = [
    Sliding(outputs, stride, _extent(size, spacing), low, dilation)
    for outputs, stride, size, spacing, (low, _), dilation in zip(
      op.results[0].shape,
      params["window_strides"],
      params["window_dimensions"],
      params["window_dilation"],
      params["padding"],
      params["base_dilation"],
    )
  ]
  match op.name:
    case "reduce_window":  # Its identities are operands, so it does its own masking.
      fills = [Fill.ANY] * len(op.results)
    case "select_and_gather_add":
      fills = [Fill.ZERO, _selection_identity(op)]
    case name:
      fills = [{"max": Fill.LOWEST, "min": Fill.HIGHEST, "sum": Fill.ZERO}[name[-3:]]]
  # Along a batch dimension no window of a real output holds padding.
  reaches = [slide != Sliding(size) for slide, size in zip(slides, shape)]

  def lower(site: Site, *operands: Any) -> list[Any]:
    xs, identities = list(operands[: len(fills)]), operands[len(fills) :]
    for d, (slide, split) in enumerate(zip(slides, site.splits)):
      if identities and split.sharded and reaches[d]:
        start = slide.start(split)
        xs = [elements.mask(x, d, start, shape[d], value) for x, value in zip(xs, identities)]
    padding = _local_padding(slides, site.splits, params["padding"])
    results = site.bind(*xs, *identities, padding=tuple((lo, max(hi, 0)) for lo, hi in padding))
    return [lax.slice(y, (0,) * y.ndim, local) for y, local in zip(results, site.shapes)]

  tensors: list[list[Dim | None]] = [
    [slide.operand(d, fill if reaches[d] else Fill.ANY) for d, slide in enumerate(slides)]
    for fill in fills
  ]
  tensors += [[]] * (len(op.operands) - len(fills))
  tensors += [[slide.result(d) for d, slide in enumerate(slides)]] * len(op.results)
  return Rule([slide.factor() for slide in slides], tensors, lower, Priority.CONTRACTION)


@register("select_and_scatter_add")
def _pooling_gradient(op: Operation) -> Rule:
  """Each shard replays all the windows that touch its part of the result."""
  params, shape = op.params, op.results[0].shape
  factors, source, operand, result, margins = [], [], [], [], []
  for d, (extent, stride, (low, _)) in enumerate(
    zip(params["window_dimensions"], params["window_strides"], params["padding"])
  ):
    reach = max(extent, stride)
    first = _ceil_div(low - reach + 1, stride)
    more = (stride - 1 + low) // stride - first
    factors.append(Factor(_ceil_div(shape[d], stride)))
    source.append(Dim(d, 1, first, more, fill=Fill.ZERO))
    halo = (more - 1) * stride + reach
    operand.append(Dim(d, stride, first * stride - low, halo, fill=_selection_identity(op)))
    result.append(Dim(d, stride))
    margins.append(low - first * stride)

  def lower(site: Site, cotangent: Any, x: Any) -> list[Any]:
    cut = [split.sharded for split in site.splits]
    padding = tuple((0, 0) if c else whole for c, whole in zip(cut, params["padding"]))
    (y,) = site.bind(cotangent, x, padding=padding)
    starts = [margin if c else 0 for c, margin in zip(cut, margins)]
    return [lax.slice(y, starts, [start + n for start, n in zip(starts, site.shapes[0])])]

  return Rule(factors, [source, operand, result], lower, Priority.CONTRACTION)
