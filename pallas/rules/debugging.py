"""Rules that print and assert, which the runtime does without calling back into Python."""

import string
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from smalti.mosaic import dtypes, ir, ops
from smalti.mosaic.builder import Builder
from smalti.pallas import avals, settings
from smalti.pallas.jax_internals import jax_debugging, pallas_core
from smalti.pallas.lowering import Context, rule

Piece = str | ir.Value  # Of a line: text as it should come out, or a value to show.

_PLACEHOLDERS = {"bool": "{b}", "int": "{}", "uint": "{u}", "float": "{f}"}


def _pieces(format: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Piece]:
  """What `str.format` would join."""
  formatter, unnumbered = string.Formatter(), 0
  for text, field, spec, conversion in formatter.parse(format):
    yield text
    if field is None:
      continue
    if not field:
      field, unnumbered = str(unnumbered), unnumbered + 1
    try:
      value, _ = formatter.get_field(field, args, kwargs)
    except (AttributeError, LookupError, TypeError):
      raise avals.Unsupported(f"no argument fits {{{field}}} in the format {format!r}") from None
    if not any(isinstance(leaf, ir.Value) for leaf in jax.tree.leaves(value)):
      yield formatter.format_field(formatter.convert_field(value, conversion), spec or "")
    elif spec:
      raise avals.Unsupported(f"only Python can apply the format `:{spec}`; use a plain `{{}}`")
    else:
      yield from _shown(value)


def _shown(tree: Any) -> Iterator[Piece]:
  """A value, or a container of them as Python would show it."""
  leaves, structure = jax.tree.flatten(tree)
  first, *rest = str(structure.unflatten([_Hole()] * len(leaves))).split(repr(_Hole()))
  yield first
  for leaf, text in zip(leaves, rest):
    if not isinstance(leaf, ir.Value) and hasattr(leaf, "gather"):
      raise avals.Unsupported("a ref cannot be printed; print what it holds, `ref[...]`")
    yield from (leaf if isinstance(leaf, ir.Value) else str(leaf), text)


class _Hole:
  def __repr__(self) -> str:
    return "\0"


def _message(b: Builder, pieces: Sequence[Piece]) -> tuple[str, list[ir.Value]]:
  """The runtime's format for text and scalars, and the 64-bit values that go with it."""
  text, values = "", []
  for piece in pieces:
    if isinstance(piece, str):
      text += ops.escape(piece)
      continue
    text += _PLACEHOLDERS[piece.dtype.kind]
    wide = dtypes.F64 if piece.dtype.is_float else dtypes.I64
    values.append(b.bitcast(b.convert(piece, wide), dtypes.I64))
  return text, values


def print_pieces(b: Builder, pieces: Sequence[Piece]) -> None:
  """An array is shown in full, in nested brackets with a line for each row."""
  for i, piece in enumerate(pieces):
    if isinstance(piece, ir.Value) and piece.rank:
      print_pieces(b, pieces[:i])
      _print_array(b, b.spill(piece), 1)
      print_pieces(b, pieces[i + 1 :])
      return
  text, values = _message(b, pieces)
  if text:
    b.op("call", values, function="smalti_print", message=text, verbatim=True, ordered="it prints")


def _print_array(b: Builder, ref: ir.Value, depth: int) -> None:
  if ref.rank == 0 or ref.size == 0:
    print_pieces(b, [b.load(ref) if ref.size else "[]"])
    return
  print_pieces(b, ["["])
  with b.loop(ref.shape[0]) as i:
    with b.when(b.apply("gt", i, 0)):
      print_pieces(b, ["\n" * (ref.rank - 1) + " " * (depth if ref.rank > 1 else 1)])
    _print_array(b, b.at(ref, i), depth + 1)
  print_pieces(b, ["]"])


@rule("debug_print")
def _debug_print(
  ctx: Context,
  *values: ir.Value,
  fmt: str,
  in_tree: Any,
  static_args: Any,
  has_placeholders: bool,
  **_: Any,
) -> list[ir.Value]:
  args, kwargs = jax_debugging.merge_callback_args(in_tree, values, static_args)
  if has_placeholders:
    pieces = list(_pieces(fmt, args, kwargs))
  else:
    pieces = [fmt, *(piece for arg in args for piece in (" ", *_shown(arg)))]
  ctx.interface.has_side_effect = True
  print_pieces(ctx.b, [*pieces, "\n"])
  return []


@rule("check")
def _check(ctx: Context, *leaves: ir.Value, err_tree: Any, debug: bool) -> list[ir.Value]:
  """`pl.debug_check` counts only while `pl.enable_debug_checks` is on."""
  if debug and not pallas_core.debug_checks_enabled():
    return []
  b, error = ctx.b, err_tree.unflatten(leaves)
  for (effect, failed), structure in zip(error._pred.items(), error._metadata.values()):
    exception = structure.unflatten(error._payload[effect])
    if not hasattr(exception, "fmt_string") or len(error._pred) != len(error._metadata):
      raise avals.Unsupported("only `debug_check` and `checkify.check` can fail a kernel")
    pieces = _pieces(exception.fmt_string, exception.args, exception.kwargs)
    text, values = _message(b, [p if isinstance(p, str) or not p.rank else "[...]" for p in pieces])
    holds = b.apply("not", b.reduce("or", failed, range(failed.rank)))
    b.check(holds, f"check failed: {text}", values)
  ctx.interface.has_side_effect = True
  return []


@rule("debug_callback")
def _debug_callback(ctx: Context, *_: ir.Value, **__: Any) -> list[ir.Value]:
  current = settings.current()
  if current is None or current.chip is None or current.chip.platform != "tpu":
    raise avals.Unsupported("compiled code cannot call Python; `pl.debug_print` shows values")
  warnings.warn(f"The callback at {ctx.b.loc} will not run, as on a real TPU.", stacklevel=1)
  return []


@rule("trace_value", "dce_sink")
def _for_tools_only(ctx: Context, *_: ir.Value, **__: Any) -> list[ir.Value]:
  return []
