"""Builds small kernels in tile IR, for tests."""

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import pipeline
from smalti.mosaic.cpu.llvm import target
from smalti.mosaic.ir import dtypes, errors, ops, verifier
from smalti.mosaic.ir.builder import Builder, unit_axes

LOCATION = errors.Location("model.py", 12)


class KernelBuilder(Builder):
  def __init__(self) -> None:
    self.kernel = ir.Kernel("example", LOCATION)
    super().__init__(self.kernel.body, LOCATION)

  def operand(self, name: str, *shape: int, dtype: dtypes.DType = dtypes.F32) -> ir.Value:
    index, type = len(self.find("operand")), ir.Ref(shape, dtype)
    return self.value(ops.Operand(index, name=name, space=ir.Space.VMEM), type)

  def unknown(self, dtype: dtypes.DType = dtypes.I64) -> ir.Value:
    """A scalar of which nothing is known."""
    return self.load(self.operand("unknown", dtype=dtype))

  def scratch(self, name: str, *shape: int) -> ir.Value:
    return self.alloc(shape, dtypes.F32, name, ir.Space.VMEM)

  def fill(self, ref: ir.Value, mask: ir.Value | None = None) -> None:
    self.store(ref, self.const(1, ref.dtype, ref.shape), mask)

  def block(
    self, array: ir.Value, shape: ir.Shape, *indices: ir.Value | int, output: bool = False
  ) -> ir.Value:
    starts = [self.mul(self.index(i), n) for i, n in zip(indices, shape, strict=True)]
    axes, padding, name = unit_axes(len(shape)), ((0, 0),) * len(shape), memory.buffer(array).name
    block = ops.Block(array, starts, axes, output, padding, name=name, space=ir.Space.VMEM)
    return self.value(block, ir.Ref(shape, array.dtype))

  def find(self, name: str) -> list[ir.Op]:
    """The operations that print with this name."""
    walk = self.kernel.body.walk()
    return [
      op for op in walk if name == (op.kind if isinstance(op, ops.Elementwise) else op.mnemonic)
    ]

  def run_through(self, last: str) -> None:
    """Runs the pipeline's passes until the one named `last` has run."""
    for name, run in pipeline.passes(target.AVX2):
      run(self.kernel)
      verifier.verify(self.kernel)
      if name == last:
        return
    raise ValueError(f"There is no pass named {last}.")
