"""Turns synchronisation and printing into calls of the runtime, whose functions are in `abi.h`.

    semaphore_wait(%cell, %n, %n) {message='...'}
becomes
    call(%cell, %n, %n) {function='smalti_wait', fallible=True, formats=True, message='...'}
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.cpu.ops import AwaitCopies, FillUnlogged, LogWrite, RuntimeCall
from smalti.mosaic.ir import errors, ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, ops.RuntimeOp):
      return None
    return b.op(_call(b, op), *(x.type for x in op.results)).results

  if any(isinstance(op, ops.RuntimeOp) for op in kernel.body.walk()):
    rewrite.rewrite(kernel.body, visit)
  kernel.stage = ir.Stage.RUNTIME


def _call(b: Builder, op: ops.RuntimeOp) -> RuntimeCall:
  match op:
    case ops.SemaphoreSignal():
      return RuntimeCall("smalti_signal", [op.cell, op.amount])
    case ops.SemaphoreWait():
      return _reporting(op, "smalti_wait", [op.cell, op.at_least, op.decrement])
    case ops.SemaphoreRead():
      return RuntimeCall("smalti_read", [op.cell])
    case ops.BindBarrier():
      return RuntimeCall("smalti_bind_barrier", [op.cell, op.collective_id, op.core])
    case ops.DeviceBarrier():
      return RuntimeCall("smalti_device_barrier", [], fallible=True)
    case ops.Lockstep():
      return RuntimeCall("smalti_lockstep", [], fallible=True)
    case ops.Yield():
      return RuntimeCall("smalti_yield", [], fallible=True)
    case ops.Print():
      return RuntimeCall("smalti_print", [], formats=True, message=op.text, values=op.values)
    case ops.SendToHost():
      return RuntimeCall("smalti_send_to_host", _bytes_of(b, op.ref))
    case ops.CallHost():
      return _reporting(op, "smalti_call_host", [b.index(op.index)])
    case ops.ReceiveFromHost():
      return RuntimeCall("smalti_receive_from_host", _bytes_of(b, op.ref))
    case ops.NoteOrigin():
      shape = [op.shape, b.index(op.shape.size)]
      return _reporting(op, "smalti_note_origin", shape, fallible=False)
    case ops.ReportOrigin():
      return _reporting(op, "smalti_report_origin", [op.number])
    case FillUnlogged():
      arguments = [*_bytes_of(b, op.array), *_bytes_of(b, op.element)]
      return RuntimeCall("smalti_fill_unlogged", arguments)
    case LogWrite():
      return RuntimeCall("smalti_log_write", [op.ref, op.length, op.count, b.index(op.stride)])
    case AwaitCopies():
      return RuntimeCall("smalti_await_copies", [op.ref, b.index(op.first), b.index(op.end)])
  raise errors.CompilerBug(f"No function of the runtime carries out `{op.mnemonic}`, at {op.loc}.")


def _reporting(
  op: ops.Reporting, function: str, arguments: Sequence[ir.Value], fallible: bool = True
) -> RuntimeCall:
  return RuntimeCall(
    function, arguments, fallible=fallible, formats=True, message=op.message, values=op.values
  )


def _bytes_of(b: Builder, ref: ir.Value) -> list[ir.Value]:
  return [ref, b.index(ref.size * ref.dtype.itemsize)]
