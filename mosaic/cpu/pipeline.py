"""The passes in their order: from the frontend's tile IR to LLVM IR."""

import functools
import importlib
import os
import pathlib
import re
import time
from collections.abc import Callable

from smalti.mosaic import ir
from smalti.mosaic.cpu.llvm import compile, emit
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.cpu.passes import (
  allocate,
  bound_exponents,
  buffer_carries,
  call_runtime,
  expose_buffers,
  forward_copies,
  fuse,
  fuse_epilogues,
  infer_layouts,
  issue_copies,
  join_short_rows,
  keep_panels,
  log_writes,
  lower_dots,
  lower_grid,
  merge_updates,
  narrow_uniform,
  orient_dots,
  overlap_copies,
  place_blocks,
  reshape_in_memory,
  retile_grid,
  roll_loops,
  share_loops,
  sink_reshapes,
  skip_masked,
  skip_overwritten,
  skip_unread,
  stage_sums,
  strip_rows,
  tile_nests,
)
from smalti.mosaic.ir import errors, printer, verifier
from smalti.mosaic.passes import bound_accesses, bound_carries, fill_memory, schedule_grid, simplify
from smalti.mosaic.sanitize import trace_invalid

Pass = Callable[[ir.Kernel], None]


def _scheduling() -> list[tuple[str, Pass]]:
  """These settle which grid axes are independent, whatever the target."""
  return [
    ("issue_copies", issue_copies.run),
    ("simplify", simplify.run),
    ("schedule_grid", schedule_grid.run),
  ]


def schedule(kernel: ir.Kernel) -> None:
  """Runs the passes as far as the proof of independent steps, for tools that show or use it."""
  for _, run in _scheduling():
    run(kernel)


def _of_sanitizer(name: str) -> tuple[str, Pass]:
  """It is imported when it runs, since most processes never sanitize."""
  return name, lambda kernel: importlib.import_module(f"smalti.mosaic.sanitize.{name}").run(kernel)


def passes(target: Target, sanitized: bool = False) -> list[tuple[str, Pass]]:
  def if_sanitized(*named: tuple[str, Pass]) -> tuple[tuple[str, Pass], ...]:
    return named if sanitized else ()

  return [
    # The kernel as written: blocks are copies, and accesses may be out of range.
    ("roll_loops", roll_loops.run),  # First, so that every other pass has less to do.
    ("trace_invalid", trace_invalid.run),
    *if_sanitized(
      _of_sanitizer("start_sanitizer"),
      ("simplify", simplify.run),  # A load that nothing uses is no access.
      _of_sanitizer("detect_races"),
      _of_sanitizer("check_parallel_loops"),
    ),
    ("bound_carries", bound_carries.run),
    *_scheduling(),  # Before checks and staging add effects of their own.
    *if_sanitized(
      _of_sanitizer("track_taint"),  # First, to see the kernel's own operations alone.
      _of_sanitizer("check_grid_steps"),
      _of_sanitizer("check_multiple_of"),
      _of_sanitizer("emulate_interpreter"),
      ("simplify", simplify.run),
    ),
    ("fill_memory", fill_memory.run),  # After the sanitizer, to which a fill is no write.
    ("bound_accesses", bound_accesses.run),  # While a block still bounds its own accesses.
    ("log_writes", log_writes.run),  # After the checks, so that what is logged is in range.
    ("forward_copies", forward_copies.run),  # Likewise for what is forwarded.
    ("retile_grid", retile_grid.run),
    ("skip_overwritten", skip_overwritten.run),
    ("place_blocks", place_blocks.run),
    ("lower_grid", lower_grid.run),
    ("skip_unread", skip_unread.run),
    # From tiles to buffers.
    ("buffer_carries", buffer_carries.run),  # Before dots, so that they accumulate in a carry.
    ("narrow_uniform", narrow_uniform.run),
    ("reshape_loads", reshape_in_memory.where_free),  # So that dots see what they read.
    ("orient_dots", functools.partial(orient_dots.run, target=target)),
    ("simplify", simplify.run),  # What follows counts uses.
    ("skip_masked", functools.partial(skip_masked.run, target=target)),
    ("lower_dots", functools.partial(lower_dots.run, target=target)),
    ("sink_reshapes", sink_reshapes.run),  # After dots, whose sums it would hide.
    ("bound_exponents", bound_exponents.run),  # While a maximum is still one reduction.
    ("stage_sums", stage_sums.run),
    ("drop_dead_code", simplify.drop_dead_code),
    ("expose_buffers", expose_buffers.run),
    ("reshape_in_memory", reshape_in_memory.everywhere),
    ("simplify", simplify.run),
    ("fuse", fuse.run),
    ("merge_updates", merge_updates.run),
    ("simplify", simplify.run),
    ("keep_panels", keep_panels.run),
    ("strip_rows", strip_rows.run),
    # From buffers to registers.
    ("drop_dead_code", simplify.drop_dead_code),
    ("join_short_rows", join_short_rows.run),
    ("infer_layouts", functools.partial(infer_layouts.run, target=target)),
    ("fuse_epilogues", fuse_epilogues.run),  # Once strides are known.
    ("tile_nests", tile_nests.run),
    ("share_loops", share_loops.run),
    ("overlap_copies", overlap_copies.run),
    ("call_runtime", call_runtime.run),
    ("allocate", allocate.run),
  ]


def to_llvm(kernel: ir.Kernel, target: Target, label: str = "", *, verify: bool = False) -> str:
  """Lowers `kernel` in place, leaving what the runtime must know in its attributes.

  If SMALTI_DUMP names a folder, the IR after each pass goes to a folder in it, named for the
  kernel and `label`. Then, or with `verify`, each pass's result is verified.
  """
  dump = _Dump(f"{kernel.name}-{label}" if label else kernel.name)
  careful = dump.folder is not None or verify
  verifier.verify(kernel)
  dump.write("frontend.ir", lambda: printer.to_text(kernel, locations=True))
  for name, run in passes(target, kernel.checks is not None):
    run(kernel)
    dump.write(f"{name}.ir", lambda: printer.to_text(kernel, locations=True))
    try:
      if careful:
        verifier.verify(kernel)
    except errors.CompilerBug as bug:
      raise errors.CompilerBug(f"After the pass {name}: {bug}") from None
  text = emit.emit(kernel, target)
  dump.write("emit.ll", lambda: text)
  dump.write("machine.s", lambda: compile.to_assembly(text, target))
  return text


class _Dump:
  def __init__(self, name: str) -> None:
    root = os.environ.get("SMALTI_DUMP")
    self.folder = pathlib.Path(root, re.sub(r"[^\w.-]", "_", name)) if root else None
    self.count, self.since = 0, time.perf_counter()

  def write(self, file: str, text: Callable[[], str]) -> None:
    if self.folder is None:
      return
    comment = ";" if file.endswith(".ll") else "#"
    heading = f"{comment} {(time.perf_counter() - self.since) * 1e3:.2f} ms\n"
    self.folder.mkdir(parents=True, exist_ok=True)
    (self.folder / f"{self.count:02}-{file}").write_text(heading + text())
    self.count, self.since = self.count + 1, time.perf_counter()
