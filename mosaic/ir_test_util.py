"""Builds small kernels in tile IR, for tests."""

from smalti.mosaic import ir
from smalti.mosaic.cpu import pipeline
from smalti.mosaic.cpu.llvm import target
from smalti.mosaic.ir import dtypes, errors, verifier
from smalti.mosaic.ir.builder import Builder, unit_axes

LOCATION = errors.Location("model.py", 12)


class KernelBuilder(Builder):
  def __init__(self) -> None:
    self.kernel = ir.Kernel("example", LOCATION)
    super().__init__(self.kernel.body, LOCATION)

  def operand(self, name: str, *shape: int, dtype: dtypes.DType = dtypes.F32) -> ir.Value:
    index, type = len(self.find("operand")), ir.Ref(shape, dtype)
    return self.value("operand", [], type, name=name, space="vmem", index=index)

  def unknown(self, dtype: dtypes.DType = dtypes.I64) -> ir.Value:
    """A scalar of which nothing is known."""
    return self.load(self.operand("unknown", dtype=dtype))

  def scratch(self, name: str, *shape: int) -> ir.Value:
    return self.alloc(shape, dtypes.F32, name, "vmem")

  def fill(self, ref: ir.Value, mask: ir.Value | None = None) -> None:
    self.store(ref, self.const(1, ref.dtype, ref.shape), mask)

  def block(
    self, array: ir.Value, shape: ir.Shape, *indices: ir.Value | int, output: bool = False
  ) -> ir.Value:
    starts = [self.mul(self.index(i), n) for i, n in zip(indices, shape, strict=True)]
    assert array.op is not None
    return self.value(
      "block",
      [array, *starts],
      ir.Ref(shape, array.dtype),
      axes=unit_axes(len(shape)),
      padding=((0, 0),) * len(shape),
      name=array.op["name"],
      space="vmem",
      output=output,
    )

  def find(self, name: str) -> list[ir.Op]:
    return [op for op in self.kernel.body.walk() if op.name == name]

  def run_through(self, last: str) -> None:
    """Runs the pipeline's passes until the one named `last` has run."""
    for name, run in pipeline.passes(target.AVX2):
      run(self.kernel)
      verifier.verify(self.kernel)
      if name == last:
        return
    raise ValueError(f"There is no pass named {last}.")
