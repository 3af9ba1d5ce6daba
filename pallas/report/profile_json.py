"""A profile as JSON. The timeline is left to the trace."""

import dataclasses
import json
from typing import Any

from smalti.pallas.report.profile_report import Kernel, Profile


def render(profile: Profile) -> str:
  content = {
    "chip": profile.chip,
    "seconds": profile.seconds,
    "kernels": list(map(_kernel, profile.kernels)),
    "outside": [_placed(op, "name", "seconds", "flops", "hbm_bytes") for op in profile.outside],
    "assumptions": profile.assumptions,
    "peaks": dataclasses.asdict(profile.peaks),
    "accuracy": profile.accuracy and dataclasses.asdict(profile.accuracy),
  }
  return json.dumps(content, indent=2)


def _placed(thing: Any, *names: str) -> dict[str, Any]:
  fields = {name: getattr(thing, name) for name in names}
  return fields | {"file": thing.place.file, "line": thing.place.line}


def _kernel(kernel: Kernel) -> dict[str, Any]:
  return {
    **_placed(kernel, "name", "calls", "seconds", "flops", "hbm_bytes", "bound", "shares"),
    "traffic": list(map(dataclasses.asdict, kernel.traffic)),
    "caveat": kernel.caveat or None,
    "lines": [
      _placed(line, "seconds", "unit") | {"source": line.place.source} for line in kernel.lines
    ],
    "losses": [_placed(loss, "kind", "seconds", "message", "rewrite") for loss in kernel.losses],
  }
