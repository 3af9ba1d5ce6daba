"""Tests that each kind of synchronisation becomes its function of the runtime."""

from absl.testing import absltest

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.dtypes import I64
from smalti.mosaic.ir_test_util import KernelBuilder


class CallRuntimeTest(absltest.TestCase):
  def test_calls(self):
    b = KernelBuilder()
    cell = b.alloc((), I64, "ready", ir.Space.SEMAPHORE)
    b.op(ops.SemaphoreSignal(cell, b.index(2)))
    count = b.value(ops.SemaphoreRead(cell), ir.Tile((), I64))
    b.op(ops.SemaphoreWait(cell, count, b.index(1), message="a wait for {}", values=[count]))
    b.op(ops.DeviceBarrier())
    b.run_through("call_runtime")
    signal, read, wait, meet = b.find("call")
    found = [(op.function, op.fallible) for op in (signal, read, wait, meet)]
    names = ["smalti_signal", "smalti_read", "smalti_wait", "smalti_device_barrier"]
    self.assertEqual(found, list(zip(names, [False, False, True, True])))
    self.assertEqual((wait.arguments[:2], wait.values), ([cell, read.result], [read.result]))
    self.assertEqual(wait.message, "a wait for {}, in kernel `example` at model.py:12")


if __name__ == "__main__":
  absltest.main()
