"""Rules that print and assert. The runtime formats the text, and only writes it through Python."""

import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import interpreters, operands
from smalti.pallas.frontend import avals, refs
from smalti.pallas.frontend.lowering import Context, rule


class _Field(NamedTuple):
  """A value to show, each element by a format of Python's if there is one."""

  value: ir.Value
  spec: str = ""


Piece = str | _Field  # Of a line. Text stands as it should come out.

_PLACEHOLDERS = {"bool": "{b}", "int": "{}", "uint": "{u}", "float": "{f}"}
# The formats that mean the same to Python and to printf.
_SPEC = re.compile(r"(?P<align>[<>]?)(?P<rest>[+ ]?#?\d{0,3}(\.\d{1,2})?)(?P<type>[dxXeEfFgG]?)")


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
    if not any(isinstance(leaf, (ir.Value, refs.Ref)) for leaf in jax.tree.leaves(value)):
      yield formatter.format_field(formatter.convert_field(value, conversion), spec or "")
    else:
      yield from _shown(value, spec or "")


def _shown(tree: Any, spec: str = "") -> Iterator[Piece]:
  """A value, or a container of them as Python would show it."""
  leaves, structure = jax.tree.flatten(tree)
  first, *rest = str(jax.tree.unflatten(structure, [_Hole()] * len(leaves))).split(repr(_Hole()))
  yield first
  for leaf, text in zip(leaves, rest):
    if isinstance(leaf, refs.Ref):
      raise avals.Unsupported("a ref cannot be printed; print what it holds, `ref[...]`")
    yield from (_Field(leaf, spec) if isinstance(leaf, ir.Value) else str(leaf), text)


class _Hole:
  def __repr__(self) -> str:
    return "\0"


def _placeholder(dtype: dtypes.DType, spec: str) -> str:
  if not spec:
    return _PLACEHOLDERS[dtype.kind]
  match = _SPEC.fullmatch(spec)
  conversion = match and (match["type"] or ("g" if dtype.is_float else "d"))
  if not match or not conversion or (dtype.is_float and conversion in "dxX"):
    raise avals.Unsupported(f"only Python can show {dtype} as `:{spec}`; use a plain `{{}}`")
  return f"{{%{'-' * (match['align'] == '<')}{match['rest']}{conversion}}}"


def _message(b: Builder, pieces: Sequence[Piece]) -> tuple[str, list[ir.Value]]:
  """The runtime's format for text and scalars, and the 64-bit values that go with it."""
  text, values = "", []
  for piece in pieces:
    if isinstance(piece, str):
      text += ops.escape(piece)
      continue
    text += _placeholder(piece.value.dtype, piece.spec)
    wide = dtypes.F64 if text[-2] in "eEfFgG" else dtypes.I64
    values.append(b.bitcast(b.convert(piece.value, wide), dtypes.I64))
  return text, values


def _print(b: Builder, *pieces: Piece) -> None:
  """An array is shown in full, in nested brackets with a line for each row."""
  for i, piece in enumerate(pieces):
    if isinstance(piece, _Field) and piece.value.rank:
      _print(b, *pieces[:i])
      _print_array(b, b.spill(piece.value), piece.spec, 1)
      _print(b, *pieces[i + 1 :])
      return
  text, values = _message(b, pieces)
  if text:
    b.op(ops.Print(text, values))


def _print_array(b: Builder, ref: ir.Value, spec: str, depth: int) -> None:
  if ref.rank == 0 or ref.size == 0:
    _print(b, _Field(b.load(ref), spec) if ref.size else "[]")
    return
  _print(b, "[")
  with b.loop(ref.shape[0]) as i:
    with b.when(b.apply("gt", i, 0)):
      _print(b, "\n" * (ref.rank - 1) + " " * (depth if ref.rank > 1 else 1))
    _print_array(b, b.at(ref, i), spec, depth + 1)
  _print(b, "]")


@rule("debug_print", ignores="logging_record np_printoptions ordered partitioned")
def _debug_print(
  ctx: Context,
  *values: ir.Value,
  fmt: str,
  in_tree: Any,
  static_args: Any,
  has_placeholders: bool,
) -> list[ir.Value]:
  print_line(ctx, fmt, *operands.of_debug_print(in_tree, values, static_args), has_placeholders)
  return []


def print_line(
  ctx: Context, fmt: str, args: Sequence[Any], kwargs: dict[str, Any], has_placeholders: bool
) -> None:
  if has_placeholders:
    pieces = list(_pieces(fmt, args, kwargs))
  else:
    pieces = [fmt, *(piece for arg in args for piece in (" ", *_shown(arg)))]
  ctx.interface.has_side_effect = True  # Or XLA would merge two calls that are alike.
  ctx.interface.uses_host = True
  _print(ctx.b, *pieces, "\n")


@rule("check")
def _check(ctx: Context, *leaves: ir.Value, err_tree: Any, debug: bool) -> list[ir.Value]:
  """`pl.debug_check` counts only while `pl.enable_debug_checks` is on."""
  if debug and not interpreters.debug_checks_enabled():
    return []
  b, error = ctx.b, err_tree.unflatten(leaves)
  for (effect, failed), structure in zip(error._pred.items(), error._metadata.values()):
    exception = structure.unflatten(error._payload[effect])
    if not hasattr(exception, "fmt_string") or len(error._pred) != len(error._metadata):
      raise avals.Unsupported("only `debug_check` and `checkify.check` can fail a kernel")
    pieces = _pieces(exception.fmt_string, exception.args, exception.kwargs)
    scalars = ["[...]" if isinstance(p, _Field) and p.value.rank else p for p in pieces]
    text, values = _message(b, scalars)
    holds = b.apply("not", b.reduce("or", failed, range(failed.rank)))
    b.check(holds, f"check failed: {text}", values)
  return []


@rule("trace_value", "dce_sink", ignores="label prevent_mlir_dce")
def _for_tools_only(ctx: Context, *_: ir.Value) -> list[ir.Value]:
  return []
