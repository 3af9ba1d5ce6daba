"""A profile as text for a terminal."""

import os
from collections.abc import Iterator

from smalti.pallas.report import terminal
from smalti.pallas.report.diagnostics import Place
from smalti.pallas.report.profile_report import Kernel, Profile
from smalti.pallas.report.words import counted, scaled_text, size_text, time_text

_MOST_ROWS = 6
_MOST_LOSSES = 3
_SOURCE_WIDTH = 60


def summary(profile: Profile) -> str:
  inside = sum(kernel.seconds for kernel in profile.kernels)
  parts = f"{time_text(inside)} in {counted(len(profile.kernels), 'kernel')}"
  if profile.outside:
    parts += f", {time_text(profile.seconds - inside)} outside"
  return f"{time_text(profile.seconds)} on {profile.chip}: {parts}"


def accuracy(profile: Profile) -> str:
  if (measured := profile.accuracy) is None:
    return f"No error was measured for {profile.chip}: its model rests on its published peaks."
  return (
    f"Against {measured.timings} timings from {profile.chip}, the median error is "
    f"{measured.median_error:.0%}, and {measured.within_half:.0%} are within a factor of 1.5."
  )


def render(profile: Profile, *, colour: bool = False) -> str:
  writer = _Writer(colour)
  parts = [*map(writer.kernel, profile.kernels), writer.outside(profile), writer.ending(profile)]
  return "\n\n".join(filter(None, map("\n".join, parts)))


class _Writer(terminal.Writer):
  def kernel(self, kernel: Kernel) -> Iterator[str]:
    calls = f" in {kernel.calls:,} calls" * (kernel.calls != 1)
    yield f"{self.paint(f'kernel `{kernel.name}`', 'bold')} at {self.paint(str(kernel.place))}"
    yield f"  {self.paint(time_text(kernel.seconds), 'bold')}{calls}, bound by {kernel.bound}"
    flops = scaled_text(kernel.flops / kernel.seconds, "FLOP/s")
    bandwidth = scaled_text(kernel.hbm_bytes / kernel.seconds, "B/s")
    moved = f"{size_text(kernel.hbm_bytes)} of HBM at {bandwidth}"
    yield f"  {scaled_text(kernel.flops, 'FLOP')} at {flops}; {moved}"
    shares = [f"{unit} {share:.0%}" for unit, share in kernel.shares.items() if share >= 0.005]
    yield self.labelled("busy", "note", ", ".join(shares) or "no unit, for any time to speak of")
    if again := [f"`{t.name}` {t.times:.3g} times" for t in kernel.traffic if t.times >= 1.5]:
      yield self.labelled("copied again", "note", ", ".join(again[:_MOST_ROWS]))
    rows = [
      (
        f"{line.seconds / kernel.seconds:4.0%}",
        time_text(line.seconds),
        line.unit,
        *_cited(line.place),
      )
      for line in kernel.lines[:_MOST_ROWS]
      if line.seconds >= 0.005 * kernel.seconds
    ]
    yield from self.table(rows, indent=2, right=1)
    for loss in kernel.losses[:_MOST_LOSSES]:
      where = _cited(loss.place)[0]
      yield self.labelled(
        "loss", "warning", f"{time_text(loss.seconds)} at {where}. {loss.message}"
      )
      if loss is kernel.losses[0]:
        yield self.labelled("try", "ok", loss.rewrite)
    if kernel.caveat:
      yield self.labelled("not validated", "warning", kernel.caveat)

  def outside(self, profile: Profile) -> Iterator[str]:
    shown, rest = profile.outside[:_MOST_ROWS], profile.outside[_MOST_ROWS:]
    if shown:
      yield f"{self.paint('outside the kernels', 'bold')}, on a roofline"
    rows = [("", time_text(op.seconds), op.name, *_cited(op.place)) for op in shown]
    if rest:
      rows.append(("", time_text(sum(op.seconds for op in rest)), f"{len(rest)} more", "", ""))
    yield from self.table(rows, indent=2, right=1)

  def ending(self, profile: Profile) -> Iterator[str]:
    yield self.paint(summary(profile), "bold")
    for assumption in profile.assumptions:
      yield self.labelled("assumed", "warning", assumption)
    yield self.paint(accuracy(profile), "dim")


def _cited(place: Place) -> tuple[str, str]:
  source = place.source.strip()
  shown = source if len(source) <= _SOURCE_WIDTH else source[: _SOURCE_WIDTH - 3] + "..."
  return f"{os.path.basename(place.file)}:{place.line}" if place.line else "", shown
