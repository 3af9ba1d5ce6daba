"""Decides whether the steps of a grid axis can run on different devices.

They can if nothing passes from one to the next. `dimension_semantics` is not asked: a kernel that
carries state on a `parallel` axis still works on a one-core chip, and must keep its answer here.

The kernel is walked twice, keeping track of which elements of scratch are surely written: once as
at the first step of the inner axes, and once as at any later step. If it reads only those, then
what the previous step of the axis left behind does not matter.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.jaxlib_ext.jaxprs import calls
from smalti.xla_spmd.importer import folding
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels import positions
from smalti.xla_spmd.rules import rule

# These let one step wait for another, or for another device.
_SYNCHRONISING = frozenset(
  """
  barrier_arrive barrier_wait core_map get_barrier_semaphore get_global mpmd_map semaphore_read
  semaphore_signal semaphore_wait
  """.split()
)

# The state of a TPU's random generator is tracked as one more scratch buffer.
_GENERATOR = -1


class _Carries(Exception):
  """Ends a walk. Its text completes a sentence that starts with the grid axis."""


class _Ref:
  """An argument of the kernel."""

  def __init__(self, number: int):
    self.number = number


def carried_by(kernel: Jaxpr, grid: Any, axis: int, walked: Sequence[object]) -> str | None:
  """What may pass between the steps of `axis`. `walked` says which blocks differ between them."""
  if any(eqn.primitive.name in _SYNCHRONISING for eqn in evaluate.equations(kernel)):
    return "may be synchronised by semaphores or barriers"
  own_blocks = {grid.num_index_operands + n for n, walk in enumerate(walked) if walk}
  first_scratch = grid.num_index_operands + len(walked)
  shapes = {
    n: aval.shape
    for n, aval in enumerate(kernel.in_avals)
    # `vmap` promises that its steps do not depend on each other's scratch.
    if n >= first_scratch and axis not in grid.vmapped_dims
  }
  walker = _Walker(grid, set(range(first_scratch)) - own_blocks, shapes | {_GENERATOR: ()})
  refs = [_Ref(n) for n in range(len(kernel.invars))]
  try:
    walker.position = dict.fromkeys(range(axis + 1, len(grid.grid)), 0)
    walker.walk(kernel, refs)
    walker.position = {}
    walker.walk(kernel, refs)
  except _Carries as e:
    return str(e)
  return None


class _Walker:
  """An abstract interpreter. A value is a known scalar, a `_Ref`, or None."""

  def __init__(self, grid: Any, shared: set[int], scratch: dict[int, tuple[int, ...]]):
    self.grid = grid
    self.shared = shared
    self.position: dict[int, int] = {}
    self.written = {n: np.zeros(shape, bool) for n, shape in scratch.items()}

  def walk(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    env: dict[Any, Any] = dict(zip(jaxpr.invars, args))

    def read(atom: Any) -> Any:
      if isinstance(atom, core.Literal):
        value = None if rule.shape_of(atom.aval) else folding.literal(atom)
        return None if value is None else value[()]
      return env.get(atom)

    atoms = [*jaxpr.outvars, *(v for eqn in jaxpr.eqns for v in eqn.invars)]
    used = {atom for atom in atoms if isinstance(atom, core.Var)}
    for eqn in jaxpr.eqns:
      results = self._equation(eqn, [read(v) for v in eqn.invars], not used.isdisjoint(eqn.outvars))
      env.update(zip(eqn.outvars, results))
    return [read(v) for v in jaxpr.outvars]

  def _maybe(self, jaxpr: Jaxpr, args: Sequence[Any]) -> dict[int, np.ndarray]:
    """Walks code that might not run. Returns what is written if it does."""
    before = self.written
    self.written = dict(before)
    self.walk(jaxpr, args)
    after, self.written = self.written, before
    return after

  def _equation(self, eqn: JaxprEqn, args: list[Any], used: bool) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    refs = [arg if isinstance(arg, _Ref) else None for arg in args]
    if (axis := positions.grid_axis_of(eqn, self.grid)) is not None:
      return [np.int32(self.position[axis]) if axis in self.position else None]
    if (value := folding.elementwise(eqn, args)) is not None:
      return [value[()]]
    if name in calls.PRIMITIVES:
      return self.walk(calls.body(params), args)
    match name:
      case "run_scoped":
        return self.walk(jax_internals.without_consts(params["jaxpr"]), args)
      case "cond" if args[0] is not None:
        return self.walk(params["branches"][int(args[0])], args[1:])
      case "cond":
        ends = [self._maybe(branch, args[1:]) for branch in params["branches"]]
        self.written = {n: np.logical_and.reduce([end[n] for end in ends]) for n in self.written}
      case "scan":
        consts, _, _ = evaluate.scan_parts(eqn, args)
        after = self._maybe(params["jaxpr"], consts + refs[len(consts) :])
        self.written = after if params["length"] else self.written
      case "while":
        cond_consts, body_consts, _ = evaluate.while_parts(eqn, args)
        self._maybe(params["cond_jaxpr"], cond_consts)
        self._maybe(params["body_jaxpr"], body_consts)
      case "prng_seed":
        self._write(_GENERATOR, ...)
      case "prng_random_bits":
        self._read(_GENERATOR, ...)
      case "get" | "swap" if refs[0]:
        indices = _with_unknowns(args[1 if name == "get" else 2 :])
        region = _region(params["tree"].unflatten(indices))
        if used:
          self._read(refs[0].number, region)
        if name == "swap":
          self._write(refs[0].number, region)
      case "dma_start":
        self._copy(eqn, args)
      case "dma_wait":
        pass
      case _:
        self._by_effects(eqn, refs)
    return ()

  def _copy(self, eqn: JaxprEqn, args: list[Any]) -> None:
    source, target, _, _, device = eqn.params["tree"].unflatten(_with_unknowns(args))
    if device is not None:
      raise _Carries("has copies between devices")
    for end, is_source in ((source, True), (target, False)):
      ref, region = getattr(end, "ref", end), _region(getattr(end, "transforms", ()))
      if isinstance(ref, Sequence):
        raise _Carries("has copies whose buffers are chosen at run time")
      if isinstance(ref, _Ref):
        if is_source or eqn.params.get("add"):
          self._read(ref.number, region)
        if not is_source:
          self._write(ref.number, region)

  def _by_effects(self, eqn: JaxprEqn, refs: Sequence[_Ref | None]) -> None:
    """Any other op may read all of a ref, and may write it unless it says that it only reads."""
    for var, ref in zip(eqn.invars, refs):
      if ref:
        effects = [e for e in eqn.effects if getattr(e, "input", None) is var]
        self._read(ref.number, ...)
        if not effects or not all(isinstance(e, jax_internals.ReadEffect) for e in effects):
          self._write(ref.number, None)

  def _read(self, number: int, region: Any) -> None:
    if number in self.written and not self.written[number][region or ...].all():
      what = "the state of the random generator" if number == _GENERATOR else "scratch memory"
      raise _Carries(f"may carry {what} from one step to the next")

  def _write(self, number: int, region: Any) -> None:
    """`region` is None if it is not known."""
    if number in self.shared:
      raise _Carries("writes to an operand that its steps share")
    if number in self.written and region is not None:
      self.written[number] = written = np.array(self.written[number])
      written[region] = True


def _with_unknowns(args: Sequence[Any]) -> list[Any]:
  """In a pytree None is a node, so an unknown leaf is given as one that no index can be."""
  return [np.nan if arg is None else arg for arg in args]


def _region(transforms: Sequence[Any]) -> Any:
  """The NumPy index of an access, or None if it is not known."""
  if not transforms:
    return ...
  if len(transforms) > 1 or not hasattr(transforms[0], "indices"):
    return None
  index = []
  for part in transforms[0].indices:
    numbers = (part.start, part.size, part.stride) if hasattr(part, "stride") else (part, 1, 1)
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in numbers):
      return None
    # Always a slice: code that never runs may index past the end, which an integer would refuse.
    start, size, stride = map(int, numbers)
    index.append(slice(start, start + size * stride, stride) if stride else slice(start, start + 1))
  return tuple(index)
