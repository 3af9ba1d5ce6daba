"""CUDA's limits on a Mosaic GPU kernel's grid, cluster, threads and registers.

JAX's lowering checks none of these. The driver refuses the launch, or `ptxas` the code.
"""

import math
from collections.abc import Iterator, Sequence

from smalti.pallas.check import tiles
from smalti.pallas.check.calls import Call
from smalti.pallas.check.formulas import Position
from smalti.pallas.check.walk import Body, Step
from smalti.pallas.chips import Chip
from smalti.pallas.report.diagnostics import Diagnostic, severity

MOST_THREADS = 1024  # Of a block.
_MOST_BLOCKS = {"x": 2**31 - 1, "y": 65535, "z": 65535}
_LARGEST_CLUSTER = 16  # Mosaic GPU opts in to more than the portable 8.
_WARPGROUP = 128
_REGISTERS = 65536 // _WARPGROUP  # Of a block, for one lane of each of its warpgroups.


def diagnose(call: Call, body: Body, chip: Chip) -> Iterator[Diagnostic]:
  if (mesh := call.mesh) is None:
    return
  for message, hint in _launch(mesh.grid, mesh.cluster, mesh.num_threads or 1, chip):
    yield Diagnostic("error", "launch-limit", message, call.site, hint)
  threads = [{mesh.thread_name: index} for index in range(mesh.num_threads or 1)]
  if len(threads) * _WARPGROUP <= MOST_THREADS:
    yield from _registers(body, threads)


def _launch(
  grid: Sequence[int], cluster: Sequence[int], threads: int, chip: Chip
) -> Iterator[tuple[str, str]]:
  if all(isinstance(size, int) for size in grid):
    # The last axis is CUDA's x, the one before it y, and all the others z.
    sizes = math.prod(grid[-1:]), math.prod(grid[-2:-1]), math.prod(grid[:-2])
    for (name, most), size, group in zip(_MOST_BLOCKS.items(), sizes, [*cluster[::-1], 1, 1, 1]):
      if size * group > most:
        yield (
          f"The grid {tuple(grid)} has {size * group} blocks along CUDA's {name}, and {most} is "
          "the most.",
          "Put the longest axis last, where it may have 2**31 - 1 blocks, or loop in each block.",
        )
  if (blocks := math.prod(cluster)) > 1 and chip.generation < 9:
    yield f"{chip} has no clusters.", "Drop `cluster`, or check for `h100`."
  elif blocks > _LARGEST_CLUSTER:
    yield (
      f"The cluster {tuple(cluster)} has {blocks} blocks, and {_LARGEST_CLUSTER} is the most.",
      "Move an axis of the cluster to the grid.",
    )
  if threads * _WARPGROUP > MOST_THREADS:
    yield (
      f"{threads} warpgroups are {threads * _WARPGROUP} CUDA threads, and a block has at most "
      f"{MOST_THREADS}.",
      f"Use `num_threads={MOST_THREADS // _WARPGROUP}` or fewer, and more blocks.",
    )


def _registers(body: Body, threads: Sequence[Position]) -> Iterator[Diagnostic]:
  at_launch = min(256, _REGISTERS // len(threads) // 8 * 8)
  requests = [step for step in body.steps if step.name == "set_max_registers"]
  for step in requests:
    if not 24 <= step.params["n"] <= 256 or step.params["n"] % 8:
      message = f"A thread cannot have {step.params['n']} registers."
      hint = "Ask for a multiple of 8 from 24 to 256."
      yield Diagnostic(severity(step.is_reached), "register-limit", message, step.place, hint)
      return

  def limits(thread: Position) -> list[int]:
    """Each number of registers that the warpgroup may work with."""
    own = [step for step in requests if step.runs(thread) is not False]
    is_set = any(step.runs(thread) for step in own)
    return [step.params["n"] for step in own] + [at_launch] * (not is_set)

  least = [min(limits(thread)) for thread in threads]
  if sum(least) > _REGISTERS:
    message = (
      f"The warpgroups ask for {' + '.join(map(str, least))} registers a thread, and a block has "
      f"{_REGISTERS} to share, so one would wait for ever."
    )
    hint = 'Ask for fewer, or have a warpgroup that only copies release its own with "decrease".'
    greediest = max(requests, key=lambda step: step.params["n"])
    yield Diagnostic("error", "register-limit", message, greediest.place, hint)
  for step in (step for step in body.steps if step.name in ("wgmma", "wgmma_ref")):
    if most := [max(limits(thread)) for thread in threads if step.runs(thread) is not False]:
      yield from _accumulator(step, max(most))


def _accumulator(step: Step, registers: int) -> Iterator[Diagnostic]:
  aval = step.eqn.invars[0].aval
  whole = tiles.byte_count(aval.shape, aval.dtype) // 4 // _WARPGROUP
  if whole < registers:
    return
  message = (
    f"The accumulator of shape {aval.shape} takes {whole} registers of each thread, which has "
    f"{min(registers, 255)} in all."
  )
  hint = (
    "Use a smaller tile or fewer warpgroups, or raise the limit with `plgpu.set_max_registers`."
  )
  # One instruction takes 64 rows, which must be in registers together. The others can spill.
  is_certain = step.is_reached and whole * 64 // aval.shape[0] >= registers
  yield Diagnostic(severity(is_certain), "register-limit", message, step.place, hint)
