"""Finds constant negative indices, which JAX hands to a TPU as they are."""

from collections.abc import Iterator

from smalti.pallas.check import tpu_alignment
from smalti.pallas.check.scalars import Scalar
from smalti.pallas.check.walk import Body, Ref
from smalti.pallas.compat import indexing
from smalti.pallas.report.diagnostics import Diagnostic, severity


def diagnose(body: Body) -> Iterator[Diagnostic]:
  for step in body.steps:
    for ref, transforms in tpu_alignment.windows(step):
      indexers = (t for t in transforms or () if isinstance(t, indexing.NDIndexer))
      for index, size in (pair for t in indexers for pair in zip(t.indices, t.shape)):
        start = index.start if isinstance(index, indexing.Slice) else index
        value = start.value if isinstance(start, Scalar) else start
        if isinstance(ref, Ref) and isinstance(value, int) and value < 0:
          message = (
            f"The index {value} into `{ref.name}` is out of range: a TPU does not count from the "
            "end."
          )
          hint = f"Write {size + value}." if size + value >= 0 else "Keep the index in range."
          yield Diagnostic(severity(step.is_reached), "negative-index", message, step.place, hint)
