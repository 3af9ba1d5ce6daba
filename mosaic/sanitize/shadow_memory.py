"""The shadows of buffers: where they live, and loads, stores and copies that mirror a kernel's.

A worker's own buffer has its shadow beside it in the arena. The runtime holds those of operands and
of memory that peers reach, because whoever touches them first must find them set up.
"""

import dataclasses

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import bit_taint, buffers, origins, probes, propagation
from smalti.mosaic.sanitize.propagation import Shadow
from smalti.mosaic.sanitize.taint import Taint


class ShadowMemory:
  def __init__(self, taint: Taint, table: origins.Table) -> None:
    self._taint, self._table = taint, table
    self._shadows: dict[ir.Value, ir.Value] = {}  # By root.

  def has(self, ref: ir.Value) -> bool:
    return buffers.root_of(ref) in self._taint.values

  def define(self, b: Builder, op: ops.Buffer) -> None:
    """Sets up the shadow of the buffer that `op` has just made."""
    root, reached = op.result, op.result in self._taint.reached
    if isinstance(op, ops.Operand) or (isinstance(op, ops.Alloc) and reached):
      shadow = self._shared(b, root, root)
    elif isinstance(op, ops.Block) and op.output:
      array = self._shadows[op.source]
      if reached:
        shadow = b.regroup(array, root.shape)
      else:
        # A new output's shadow starts out tainted, so fetching that saves a fill at each move.
        is_new = buffers.is_output(op.source)
        unfetched = ops.Contents.FETCHED if is_new else ops.Contents.UNDEFINED
        fill = self._initial(op.source if is_new else root)
        contents = op.contents if op.is_fetched else unfetched
        block = dataclasses.replace(op, source=array, fill=fill, contents=contents)
        shadow = b.value(block, self._type(root))
    else:
      alloc = ops.Alloc(name=op.name, space=op.space, strides=op.strides)
      shadow = b.value(alloc, self._type(root))
      self._initialize(b, op, shadow)
    self._shadows[root] = shadow

  def discard(self, b: Builder, root: ir.Value) -> None:
    self._initialize(b, memory.buffer(root), self._shadows[root])

  def _type(self, ref: ir.Value) -> ir.Ref:
    root = buffers.root_of(ref)
    if root in self._taint.retyped:
      return ir.Ref(ref.shape, dtypes.unsigned(8 * ref.dtype.itemsize))
    is_wide = root in self._taint.wide
    return ir.Ref(ref.shape, bit_taint.wide_type(ref.dtype) if is_wide else dtypes.U8)

  def _encoded(self, b: Builder, ref: ir.Value, shadow: ir.Value) -> ir.Value:
    """A tile's `shadow` as that of `ref` holds it."""
    dtype = self._type(ref).dtype
    by_byte = buffers.root_of(ref) in self._taint.retyped
    return _to_bytes(b, shadow, dtype) if by_byte else b.convert(shadow, dtype)

  def _decoded(self, b: Builder, ref: ir.Value, stored: ir.Value, wide: bool) -> ir.Value:
    """The reverse. The result is a byte shadow unless it is wanted `wide`."""
    dtype = bit_taint.wide_type(ref.dtype) if wide else dtypes.U8
    by_byte = buffers.root_of(ref) in self._taint.retyped
    return _from_bytes(b, stored, dtype) if by_byte else b.convert(stored, dtype)

  def _initial(self, root: ir.Value) -> int:
    origin = self._taint.fresh.get(root)
    return self._table.number(origin) if origin else 0

  def _shared(self, b: Builder, ref: ir.Value, buffer: ir.Value) -> ir.Value:
    """The shadow of `buffer` on the core and device where `ref` is."""
    op = memory.buffer(buffer)
    is_output = ref is buffer and buffers.is_result(buffer)
    arguments = [*probes.identity(b, ref, buffer), self._initial(buffer), is_output]
    arguments += [self._type(buffer).dtype.itemsize, *probes.listed(buffer.shape)]
    what = f"{'the output ' * is_output}{buffers.name_of(buffer)}"
    return probes.probe_buffer(b, "shadow", arguments, what, op, self._type(buffer))

  def _initialize(self, b: Builder, op: ops.Buffer, shadow: ir.Value) -> None:
    initial = b.const(self._initial(op.result), dtypes.U8, shadow.shape)
    if not isinstance(op, ops.Block):
      if op.space is not ir.Space.TEMP:
        b.store(shadow, self._encoded(b, op.result, initial))
      return
    array, starts = op.source, op.starts
    b.store(shadow, b.const(0, shadow.dtype, shadow.shape))
    with b.when(b.apply("not", bounds.is_whole(b, op))):
      inside = []
      for d, (dim, _) in enumerate(op.axes):
        assert dim is not None
        limits = b.sub(0, starts[dim]), b.sub(array.shape[dim], starts[dim])
        first, end = (b.convert(b.clamp(x, 0, shadow.shape[d]), dtypes.I32) for x in limits)
        index = b.iota(shadow.shape, d)
        inside += [b.apply("ge", index, first), b.apply("lt", index, end)]
      b.store(shadow, self._encoded(b, op.result, b.select(b.all(inside), 0, initial)))

  def mirror(self, b: Builder, ref: ir.Value) -> ir.Value:
    """The same view of the shadow as `ref` is of its buffer."""
    root = buffers.root_of(ref)
    shadow = self._shadows[root]
    if buffers.is_remote(ref):
      block = root.made_by(ops.Block)
      shadow = self._shared(b, ref, block.source if block else root)
      shadow = b.regroup(shadow, root.shape) if block else shadow
    for op in buffers.derivation(ref):
      if not isinstance(op, ops.Peer):
        shadow = b.value(dataclasses.replace(op, source=shadow), self._type(op.result))
    return shadow

  def load(self, b: Builder, op: ops.Load | ops.Gather) -> Shadow:
    """A mark that the buffer itself made learns which read met it."""
    ref, picked = op.ref, op.indices
    if not self.has(ref):
      return None
    source = self.mirror(b, ref)
    stored = b.gather(source, picked, op.result.shape) if picked else b.load(source)
    shadow = self._decoded(b, ref, stored, op.result in self._taint.wide)
    root = buffers.root_of(ref)
    block = root.made_by(ops.Block)
    carried = self._taint.carried.get(root)
    fresh = self._taint.fresh.get(
      block.source if block and buffers.is_output(block.source) else root
    )
    for mark in filter(None, (fresh, carried.origin if carried else None)):
      if not self._table.is_filling_up:
        number, origin = self._table.number(mark), self._table.number(mark.read_at(op.loc))
        marked = b.apply("eq", b.convert(shadow, dtypes.U8), number)
        shadow = b.select(marked, b.apply("xor", shadow, number ^ origin), shadow)
        with b.when(b.apply("ne", propagation.worst(b, b.convert(marked, dtypes.U8)), 0)):
          _log_read(b, ref, mark, origin)
    return shadow

  def store(self, b: Builder, op: ops.Writing, shadow: ir.Value, mask: ir.Value | None) -> None:
    target, stored = self.mirror(b, op.ref), self._encoded(b, op.ref, shadow)
    b.op(dataclasses.replace(op, ref=target, value=stored, mask=mask, atomic=False))

  def copy(self, b: Builder, dst: ir.Value, src: ir.Value, sizes: Values) -> None:
    target = self.mirror(b, dst)
    if self.has(src):
      source = self.mirror(b, src)
      retyped = [buffers.root_of(ref) in self._taint.retyped for ref in (src, dst)]
      if source.dtype is not target.dtype or retyped[0] != retyped[1]:
        wide = target.dtype is not dtypes.U8
        source = b.spill(self._encoded(b, dst, self._decoded(b, src, b.load(source), wide)))
      b.copy(target, source, sizes)
    elif tuple(size.known for size in sizes) == target.shape:
      b.store(target, b.const(0, target.dtype, target.shape))
    else:
      b.copy(target, b.constant_ref(0, target.dtype, target.shape), sizes)

  def mark(self, b: Builder, root: ir.Value, origin: ir.Value) -> None:
    """Taints the elements of a buffer where `origin` is not zero. Older taint keeps its origin."""
    target = self._shadows[root]
    stored = b.load(target)
    old = self._decoded(b, root, stored, wide=False)
    new = self._encoded(b, root, b.select(b.apply("eq", old, 0), origin, old))
    b.store(target, b.select(b.apply("ne", origin, 0), new, stored))


def _log_read(b: Builder, ref: ir.Value, mark: origins.Origin, origin: int) -> None:
  where = buffers.extent(ref)
  ranges = [(s + where.reach(d)[0], s + where.reach(d)[1] + 1) for d, s in enumerate(where.starts)]
  message = f"{ops.escape(mark.what)}, in a read of [{', '.join(['{}:{}'] * len(ranges))}]"
  probes.probe(
    b, "tainted_read", [origin], message, [end.emit(b) for pair in ranges for end in pair]
  )


def _to_bytes(b: Builder, shadow: ir.Value, word: dtypes.DType) -> ir.Value:
  """Words with the origin in each byte that has a tainted bit."""
  repeated = b.mul(b.convert(b.convert(shadow, dtypes.U8), word), word.limits[1] // 255)
  if shadow.dtype is dtypes.U8 or word is dtypes.U8:
    return repeated
  return b.apply("and", repeated, _whole_bytes(b, bit_taint.mask_of(b, shadow, word)))


def _from_bytes(b: Builder, words: ir.Value, dtype: dtypes.DType) -> ir.Value:
  """The reverse, as a shadow of `dtype`."""
  shifts = range(0, words.dtype.bits, 8)
  origin = propagation.join(b, [b.apply("shr_logical", words, shift) for shift in shifts])
  assert origin is not None
  if dtype is dtypes.U8:
    return origin
  return bit_taint.shadow_of(b, origin, _whole_bytes(b, words), dtype)


def _whole_bytes(b: Builder, words: ir.Value) -> ir.Value:
  """Sets all bits of each byte that has any."""
  for shift in 4, 2, 1:
    words = b.apply("or", words, b.apply("shr_logical", words, shift))
  return b.mul(b.apply("and", words, words.dtype.limits[1] // 255), 255)
