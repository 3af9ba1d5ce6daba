"""Runs one of the sanitizer's passes on a small kernel, for tests."""

from collections.abc import Callable

from smalti.mosaic import ir
from smalti.mosaic.ir import ops, verifier
from smalti.mosaic.ir.checks import Checks
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.sanitize import start_sanitizer

ALL_CHECKS = Checks(thorough=True, races="raise", parallel_steps=True, revisits=True)


def instrumented(
  b: KernelBuilder, *passes: Callable[[ir.Kernel], None], checks: Checks = ALL_CHECKS
) -> list[str]:
  """The names of the probes, but `start`, that the kernel has after `passes`, in order."""
  b.kernel.checks = checks
  for run in start_sanitizer.run, *passes:
    run(b.kernel)
    verifier.verify(b.kernel)
  found = [op.function for op in b.kernel.body.walk() if isinstance(op, ops.Probe)]
  return [name for name in found if name != "start"]


def output(b: KernelBuilder, *shape: int) -> ir.Value:
  ref = b.operand("out", *shape)
  assert isinstance(ref.op, ops.Operand)
  ref.op.role = "output"
  return ref
