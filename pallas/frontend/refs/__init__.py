"""Refs while a kernel is lowered, and JAX's transforms of them."""

from smalti.pallas.frontend.refs.core import (
  Indexer,
  Mapped,
  Padded,
  Rebase,
  Ref,
  Span,
  Strided,
  as_index,
)

__all__ = ["Indexer", "Mapped", "Padded", "Rebase", "Ref", "Span", "Strided", "as_index"]
