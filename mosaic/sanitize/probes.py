"""What the sanitizer's passes share: a walk, and calls of `runtime/sanitizer/probes.h`."""

from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.ir.checks import Checks
from smalti.mosaic.sanitize import buffers

Enclosing = tuple[ir.Op, ...]  # Outermost first.
Hook = Callable[[Builder, ir.Op, Enclosing], None]


def checks_of(kernel: ir.Kernel) -> Checks:
  assert kernel.checks is not None, "the kernel is not sanitized"
  return kernel.checks


def instrument(
  region: ir.Region, before: Hook | None, after: Hook | None, enclosing: Enclosing = ()
) -> None:
  """Lets the hooks add operations around each one. They run before and after those nested in it."""
  old, region.ops = region.ops, []
  b = Builder(region)
  for op in old:
    b.loc = op.loc
    if before:
      before(b, op, enclosing)
    for inner in op.regions:
      instrument(inner, before, after, (*enclosing, op))
    region.ops.append(op)
    if after:
      after(b, op, enclosing)


def probe(
  b: Builder,
  name: str,
  arguments: Sequence[Index] = (),
  message: str = "",
  values: Sequence[Index] = (),
) -> None:
  """A ref among the arguments stands for its address."""
  operands, shown = _operands(b, arguments), _operands(b, values)
  b.op(ops.Probe(name, operands, message=message, values=shown))


def probe_buffer(
  b: Builder, name: str, arguments: Sequence[Index], message: str, like: ops.Buffer, type: ir.Ref
) -> ir.Value:
  """Asks the runtime for memory of its own, which is named and placed as `like` is."""
  operands = _operands(b, arguments)
  op = ops.ProbeBuffer(name, operands, message=message, name=like.name, space=like.space)
  return b.value(op, type)


def _operands(b: Builder, items: Sequence[Index]) -> list[ir.Value]:
  return [x if isinstance(x, ir.Value) and x.is_ref else b.index(x) for x in items]


def listed(items: Sequence[Index]) -> list[Index]:
  return [len(items), *items]


def identity(b: Builder, ref: ir.Value, buffer: ir.Value | None = None) -> list[Index]:
  """What the runtime knows a buffer by: that of `ref`, or another on the same core and device."""
  buffer = buffer or buffers.root_of(ref)
  number = memory.buffer(buffer).number
  assert number is not None
  return [buffers.on_same_peer(b, ref, buffer), number]


def box(b: Builder, where: IndexMap) -> list[Index]:
  """The first and the last indices that `where` reaches."""
  ends = ([s + where.reach(d)[end] for d, s in enumerate(where.starts)] for end in (0, 1))
  return listed([index.emit(b) for corner in ends for index in corner])


def by_whom(enclosing: Enclosing) -> tuple[str, list[ir.Value]]:
  """Names the running member of each fork: a part of a message, and its values."""
  forks = [op for op in reversed(enclosing) if isinstance(op, ops.Fork)]
  names = " of ".join(f"{op.member} {{}}" for op in forks)
  return f" by {names}" if forks else "", [op.body.args[0] for op in forks]
