"""Measures how many f32 operations a second the processor can do at best."""

import concurrent.futures
import ctypes
from collections.abc import Callable

from smalti.jaxlib_ext import linker
from smalti.jaxlib_ext.system import cores
from smalti.mosaic.cpu.llvm import builder, compile, target

_TRIPS = 4_000_000


def multiply_adds() -> tuple[Callable[[], object], float]:
  """A function that keeps every core's multiply-add units full, and the operations it does."""
  host, module = target.host(), builder.Module()
  vector, chains = builder.Type("float", host.vector_bytes // 4), host.vector_registers * 3 // 4
  fn = module.function("smalti_main", builder.VOID, [builder.PTR], exported=True)
  slots = [fn.offset(fn.parameters[0], i, host.vector_bytes) for i in range(chains + 1)]
  factor, totals = fn.load(vector, slots[-1]), [fn.variable(fn.load(vector, s)) for s in slots[:-1]]
  with fn.loop(0, _TRIPS):
    for total in totals:
      total.set(fn.intrinsic("fmuladd", total.get(), factor, factor))
  for total, slot in zip(totals, slots):
    fn.store(total.get(), slot)
  fn.ret()
  library = linker.link("peak", compile.to_object(str(module), host))

  def spin(_: int) -> None:
    zeros = ctypes.create_string_buffer(len(slots) * host.vector_bytes)
    ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library.entry)(zeros)

  threads = cores.usable()
  pool = concurrent.futures.ThreadPoolExecutor(threads)
  operations = 2 * vector.lanes * chains * _TRIPS * threads
  return lambda: list(pool.map(spin, range(threads))), operations
