"""A differential fuzzer: runs random kernels compiled and in a reference, and wants equal results.

The reference is a model in NumPy, or JAX's own interpreter for a call that passes `interpret=True`.

  bazel run //tests:kernel_fuzzer -- --seed=0 --count=5000

A kernel that fails is cut down and printed as Python source.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import sys
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.mosaic import ir
from smalti.mosaic.cpu import caches, dot_plans
from smalti.mosaic.cpu.llvm import matmul, nest, outlining, sparsity, target
from smalti.mosaic.cpu.passes import (
  forward_copies,
  keep_panels,
  lower_dots,
  lower_grid,
  overlap_copies,
  retile_grid,
  roll_loops,
  share_loops,
  skip_masked,
  skip_unread,
  stage_sums,
  strip_rows,
  tile_nests,
)
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.passes import schedule_grid
from smalti.tests.cpu import numpy_pallas, random_kernels, random_writer
from smalti.tests.cpu.random_kernels import SEMANTICS

_DTYPES = {name: jnp.dtype(name).type for name in random_writer.DTYPES}
_MODULES = {"jax": jax, "jnp": jnp, "lax": jax.lax, "pl": pl, "pltpu": pltpu}
# XLA is not to keep narrow floats wide, nor to turn a division into a product.
_AS_WRITTEN = {
  "xla_allow_excess_precision": False,
  "xla_backend_optimization_level": 0,
  "xla_cpu_enable_fast_min_max": False,
  "xla_cpu_experimental_ynn_fusion_type": "",  # YNNPACK gets reductions of broadcasts wrong.
  "xla_disable_hlo_passes": "algsimp,fusion",  # A fused update may read what it has overwritten.
}


class _Wide(target.Target):
  """Gets the code that AVX-512 would, which LLVM then splits to fit the host's registers."""

  vector_bytes = 64
  vector_registers = 32


class _Eager(target.Target):
  """Gets the code that is kept for large kernels, which random ones seldom are."""


_LOWERED_THRESHOLDS = (
  (caches, "_LARGEST_PRIVATE_BYTES", 0),
  (dot_plans, "_FIRST_CACHE_BYTES", 0),
  (forward_copies, "_WORTHWHILE_BYTES", 0),
  (keep_panels, "_ROOM_BYTES", 4096),
  (keep_panels, "_WORTHWHILE_BYTES", 0),
  (lower_dots, "_PIECES_IN_CACHE", 2048),
  (lower_dots, "_WORTH_TRIMMING", 1),
  (lower_grid, "_WORK_PER_TASK", 1),
  (lower_grid, "_WORK_PER_THREAD", 1),
  (matmul, "_STRETCH", 4),
  (matmul, "_UNROLL", 2),
  (nest, "_MANY_REGISTERS", 1),
  (overlap_copies, "_WORTHWHILE_BYTES", 0),
  (outlining, "_LONGEST", 16),
  (retile_grid, "_WORTHWHILE_BYTES", 0),
  (roll_loops, "_FEWEST_FUSIBLE_REPEATS", 2),
  (roll_loops, "_LEAST_SAVING", 1),
  (roll_loops, "_SMALLEST_KERNEL", 0),
  (share_loops, "_WORK_PER_PIECE", 1),
  (skip_masked, "_WORTH_COMPILING", 0),
  (skip_masked, "_WORTH_LOOKING", 0),
  (skip_unread, "_WORTHWHILE_WORK", 0),
  (sparsity, "GRAIN", 2),
  (stage_sums, "_STREAMED_BYTES", 0),
  (stage_sums, "_STREAMED_ROWS", 2),
  (stage_sums, "_STREAMED_ROW_BYTES", 0),
  (strip_rows, "_FEWEST_STRIPS", 2),
  (strip_rows, "_STRIP_BYTES", 0),
  (tile_nests, "_WORTH_UNROLLING", 0),
)

TARGETS = {
  "host": target.host(),
  "baseline": target.host().without("sse3"),
  "wide": _Wide(*dataclasses.astuple(target.host())),
  "eager": _Eager(*dataclasses.astuple(target.host())),
}


def _schedule_backwards(kernel, schedule=schedule_grid.run):
  """Walks each independent axis from its end, which shows a false proof without a lucky race."""
  schedule(kernel)
  for grid in (op for op in kernel.body.ops if isinstance(op, ops.Grid)):
    (step,), b = grid.regions, Builder(ir.Region())
    axes = itertools.compress(zip(step.args, grid.sizes), grid.independent)
    rewrite.substitute(step, {i: b.sub(b.sub(size, 1), i) for i, size in axes})
    step.ops[:0] = b.region.ops


def _define(program, modules):
  names = {"reduce": functools.reduce, **_DTYPES, **modules}
  exec(compile("\n".join(program.lines), "<random kernel>", "exec"), names)
  return names["call"]


def _run(program, **options):
  """The results, and then the arguments as the call has left them."""
  args = list(map(jnp.array, (program.stray_scalars, *program.args[1:])))
  results = jax.jit(_define(program, _MODULES), **options)(*args)
  return list(map(np.asarray, (*results, *args)))


class _Refused(Exception):
  """JAX's interpreter cannot run the program."""


def expected(program):
  """What `_run` should give. Raises `Inexact` or `_Refused` if there is no one answer."""
  with (
    np.errstate(all="ignore"),
    mock.patch.object(numpy_pallas.MEMORY, "is_tpu", program.semantics == "tpu"),
  ):
    results = _define(program, numpy_pallas.MODULES)(*program.args)
  if program.semantics != "interpret":
    return [*results, *program.args]
  with jax.enable_x64(program.x64):
    try:
      # Aliases and stray indices give the interpreter other numbers than the model has seen.
      return list(map(numpy_pallas.exact, _run(program, compiler_options=_AS_WRITTEN)))
    except (NotImplementedError, TypeError, ValueError) as error:
      raise _Refused from error


def generate(seed, semantics):
  """A program that has one right result, and that result."""
  for attempt in itertools.count():
    program = random_kernels.program(f"{seed}.{attempt}", semantics)
    with contextlib.suppress(numpy_pallas.Inexact, _Refused):
      return program, expected(program)


def failure(program, want, machine="host"):
  """What goes wrong when `program` is compiled for one of `TARGETS` and run, if anything."""
  schedule = schedule_grid.run if machine == "host" else _schedule_backwards
  with (
    smalti.enabled("tpu-v5e" if program.semantics == "tpu" else None),
    jax.enable_x64(program.x64),
    mock.patch.object(target, "host", lambda: TARGETS[machine]),
    mock.patch.object(schedule_grid, "run", schedule),
    mock.patch.dict(os.environ, SMALTI_VERIFY="1", SMALTI_CACHE_DIR="off"),
    contextlib.ExitStack() as patches,
  ):
    for threshold in _LOWERED_THRESHOLDS if machine == "eager" else ():
      patches.enter_context(mock.patch.object(*threshold))
    try:
      got = _run(program)
    except Exception as error:
      return f"{type(error).__name__}\n{''.join(traceback.format_exception(error, limit=-4))}"
  count = len(program.args)
  names = [f"o{i}" for i in range(len(want) - count)] + [f"argument {i}" for i in range(count)]
  for name, x, y in zip(names, got, want, strict=True):
    wrong = np.argwhere(np.atleast_1d((x != y) & ((x == x) | (y == y))))
    if len(wrong):
      at = tuple(map(int, wrong[0][: x.ndim]))
      return (
        f"Wrong result\n{name}{list(at)} is {x[at]}, not {y[at]}; {len(wrong)} of {x.size} are."
      )
  return None


def _without(program, start):
  """`program` less the statement on line `start`, with all that is nested in it."""
  lines, end = program.lines, start + 1 + program.lines[start].lstrip().startswith("@")
  indent = lines[start][: -len(lines[start].lstrip())]
  while lines[end].startswith(indent + " "):
    end += 1
  first, last = (i - (end - start) * (i > start) for i in (program.body.start, program.body.stop))
  return dataclasses.replace(program, lines=lines[:start] + lines[end:], body=range(first, last))


def _simpler(program, start):
  """Programs in which the statement on line `start` is gone, or stores only zeros."""
  lines, text = program.lines, program.lines[start]
  if not text.endswith("# Needed."):
    yield _without(program, start)
  if store := re.match(r" *(\w+)\[\.\.\.\] = ", text):
    zeros = f"{store[0]}jnp.zeros({store[1]}.shape, {store[1]}.dtype)"
    yield dataclasses.replace(program, lines=(*lines[:start], zeros, *lines[start + 1 :]))


def shrunk(program, complaint, machine):
  """Simplifies each line, last first, where the program then fails in the same way."""
  for start in reversed(range(1, program.body.stop)):
    for smaller in _simpler(program, start):
      try:
        want = expected(smaller)
      except (NameError, SyntaxError, TypeError, ValueError, numpy_pallas.Inexact, _Refused):
        continue  # The line is needed.
      again = failure(smaller, want, machine)
      if again and again.splitlines()[0] == complaint.splitlines()[0]:
        program, complaint = smaller, again
        break
  return program, complaint


def report(seed, machine="host", semantics="cpu", shrink=True):
  """Describes how the kernel of this seed fails, or returns None."""
  program, want = generate(seed, semantics)
  complaint = failure(program, want, machine)
  if complaint and shrink:
    program, complaint = shrunk(program, complaint, machine)
  repeat = f"--seed={seed} --count=1 --target={machine} --semantics={semantics}"
  return complaint and f"{repeat}: {complaint}\n{program}"


def main(_):
  options, failures = flags.FLAGS, 0
  for seed in range(options.seed, options.seed + options.count):
    machine = options.target or list(TARGETS)[seed % len(TARGETS)]
    semantics = options.semantics or SEMANTICS[seed % len(SEMANTICS)]
    print(f"seed {seed} on {machine}", end="    \r", file=sys.stderr)  # In case of a crash.
    if options.show:
      print(generate(seed, semantics)[0], flush=True)
    if found := report(seed, machine, semantics, options.shrink):
      print(found, flush=True)
      failures += 1
    if seed % 100 == 99:
      jax.clear_caches()
  print(f"{failures} of {options.count} kernels failed.")
  return int(failures > 0)


if __name__ == "__main__":
  flags.DEFINE_integer("seed", 0, "The first kernel's seed; the others count up from it.")
  flags.DEFINE_integer("count", 1000, "How many kernels to run.")
  flags.DEFINE_enum("target", None, list(TARGETS), "What to compile for; by default each in turn.")
  flags.DEFINE_enum("semantics", None, SEMANTICS, "What to run as; by default each in turn.")
  flags.DEFINE_bool("shrink", True, "Cut down a kernel that fails.")
  flags.DEFINE_bool("show", False, "Print each kernel before it runs.")
  app.run(main)
