"""Walks a traced function, to find how often each kernel runs, on what, and what XLA does besides.

The body of a loop is walked once. What a kernel in it needs from each iteration becomes one more
result of a scan over the loop's integers, so all values are computed together at the end.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from smalti.jaxlib_ext.jaxprs import calls as call_primitives
from smalti.pallas.check import calls, places
from smalti.pallas.chips import Chip
from smalti.pallas.compat import jaxprs, programs
from smalti.pallas.integration import hook
from smalti.pallas.profile import kernels, loops, values, xla
from smalti.pallas.profile.loops import Loop
from smalti.pallas.profile.sites import Launch, Site, Stacked
from smalti.pallas.profile.values import Value
from smalti.pallas.report.diagnostics import Place

_SMALL = 1 << 16  # Control over arrays of no more elements is not worth an assumption.
_IDENTITIES = frozenset(
  """
  copy device_put name optimization_barrier pcast pvary reshard sharding_constraint stop_gradient
  with_memory_space_constraint
  """.split()
)


@dataclasses.dataclass(frozen=True)
class Program:
  """One device's part. It holds nothing of JAX's, so that it can be pickled."""

  launches: Sequence[Launch]
  operations: Sequence[xla.Operation]
  assumptions: Sequence[str]


def of(jaxpr: Any, arguments: Sequence[Value], chip: Chip) -> Program:
  walker = _Walker(chip)
  walker.record(xla.BOUNDARY, [*arguments, *walker.jaxpr(jaxpr, arguments)], (), None)
  return walker.finish()


@dataclasses.dataclass
class _Body:
  """What comes of walking a jaxpr."""

  results: Sequence[Value] = ()
  sites: list[Site] = dataclasses.field(default_factory=lambda: [Site()])
  assumptions: list[str] = dataclasses.field(default_factory=list)


class _Walker:
  def __init__(self, chip: Chip) -> None:
    self._chip, self._body, self._place = chip, _Body(), Place()
    self._kernels = kernels.Cache(chip)
    self._arrays: dict[Value, xla.Array] = {}

  def jaxpr(self, jaxpr: Any, args: Sequence[Value]) -> list[Value]:
    count = len(programs.parts(jaxpr)[0].outvars)
    jaxpr, consts = programs.parts(programs.without_refs(jaxpr))
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    consts = consts if len(args) < len(inputs) else ()
    bound = [values.given(c, v.aval) for c, v in zip(consts, inputs)]
    env = dict(zip(inputs, [*bound, *args], strict=True))

    def read(atom: Any) -> Value:
      return values.given(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]

    outer = self._place
    for eqn in jaxpr.eqns:
      self._place = places.of_traceback(eqn.source_info.traceback) or outer
      env.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True))
    self._place = outer
    results = list(map(read, jaxpr.outvars))
    self.keep(results[count:])  # What refs end up holding.
    return results[:count]

  def _equation(self, eqn: Any, args: list[Value]) -> Sequence[Value]:
    name, results = jaxprs.name_of(eqn.primitive), [v.aval for v in eqn.outvars]
    if eqn.primitive in hook.FRONTENDS:
      return self._launch(eqn, args)
    if name in call_primitives.PRIMITIVES or name == "custom_partitioning":
      return self.jaxpr(call_primitives.body(eqn.params), args)
    if expand := call_primitives.EXPANSIONS.get(eqn.primitive):
      with eqn.ctx.manager:
        function = expand(calls.lowering_platform(self._chip), **eqn.params)
        expanded = jax.make_jaxpr(function)(*(v.aval for v in eqn.invars))
      return self.jaxpr(expanded, args)
    if name in _IDENTITIES:
      return args
    match name:
      case "cond":
        return self._cond(eqn, *args)
      case "scan":
        return self._scan(eqn, args)
      case "while":
        return self._while(eqn, args)
      case "shard_map":
        return self._shard_map(eqn, args)
      case "axis_index":
        return [self._of_first_device(values.given(np.int32(0), results[0]))]
      case "platform_index":
        index = programs.platform_index(eqn, calls.lowering_platform(self._chip))
        return [values.given(np.int32(index), results[0])]
    if _equations_in(eqn, hook.FRONTENDS):
      self._assume(f"the kernels inside `{name}` take no time")
    if name in xla.COLLECTIVES or eqn.effects or name.endswith(("callback", "ffi_call")):
      made = [values.unknown(aval, f"the `{name}` at {self._place}") for aval in results]
    else:
      made = values.apply(functools.partial(_bind, eqn), args, results)
    self.record(name, args, made, eqn)
    return made

  def record(self, name: str, args: Sequence[Value], made: Sequence[Value], eqn: Any) -> None:
    self._body.sites[0].operations.append(self._operation(name, args, made, eqn))

  def _operation(
    self, name: str, args: Sequence[Value], made: Sequence[Value], eqn: Any
  ) -> xla.Operation:
    inputs, outputs = (tuple(map(self._array, side)) for side in (args, made))
    return xla.operation(name, inputs, outputs, self._place, eqn)

  def _array(self, x: Value) -> xla.Array:
    if x not in self._arrays:
      self._arrays[x] = xla.Array.of(x.shape, x.dtype)
    return self._arrays[x]

  def keep(self, xs: Sequence[Value]) -> None:
    """They must lie in memory here."""
    self.record(xla.KEEP, xs, (), None)

  def _assume(self, assumption: str, unknown: str = "") -> None:
    cause = f", since it follows from {unknown}" if unknown else ""
    self._body.assumptions.append(f"{self._place}: {assumption}{cause}.")

  def _launch(self, eqn: Any, args: list[Value]) -> list[Value]:
    types = tuple(tuple(v.aval for v in side) for side in (eqn.invars, eqn.outvars))
    with eqn.ctx.manager:
      devices, x64 = jax.sharding.get_abstract_mesh(), jax.enable_x64.value
    call = calls.Call(eqn.primitive, eqn.params, types[0], types[1], devices, self._place, x64)
    kernel = self._kernels.lower(call)
    made = [values.unknown(aval, f"what kernel `{kernel.name}` gives") for aval in types[1]]
    site = Site(kernel, {i: Stacked(args[i]) for i in kernel.steering})
    site.operations.append(self._operation(xla.KERNEL, args, made, eqn))
    self._body.sites.append(site)
    return made

  def _shard_map(self, eqn: Any, args: list[Value]) -> list[Value]:
    """Takes the first device's shards."""
    inner, shards = programs.parts(eqn.params["jaxpr"])[0], list[Value]()
    for x, var in zip(args, [*inner.constvars, *inner.invars]):
      shape = getattr(var.aval, "shape", ())
      corner = functools.partial(lambda x, shape: [x[tuple(map(slice, shape))]], shape=shape)
      shards += (
        [x]
        if shape == x.shape
        else map(self._of_first_device, values.apply(corner, [x], [var.aval]))
      )
    self.keep(args)
    results = self.jaxpr(eqn.params["jaxpr"], shards)
    self.keep(results)
    reason = f"the other devices of the `shard_map` at {self._place}"
    pairs = zip(results, (v.aval for v in eqn.outvars))
    return [x if x.shape == aval.shape else values.unknown(aval, reason) for x, aval in pairs]

  def _of_first_device(self, x: Value) -> Value:
    return values.assuming(x, f"{self._place}: every device has the integers of the first.")

  def _compute(self, wanted: Sequence[Value]) -> dict[Value, np.ndarray]:
    self._body.assumptions += sorted({assumption for x in wanted for assumption in x.assumed})
    return values.compute(wanted)

  # Control.

  @contextlib.contextmanager
  def _apart(self) -> Iterator[_Body]:
    outer, self._body = self._body, _Body()
    yield self._body
    self._body = outer

  def _walk_apart(self, jaxpr: Any, args: Sequence[Value]) -> _Body:
    with self._apart() as body:
      body.results = self.jaxpr(jaxpr, args)
      self.keep(body.results)
    return body

  def _adopt(self, body: _Body, factor: Value | None = None) -> None:
    for site in body.sites:
      site.factors += [Stacked(factor)] if factor else []
    self._body.sites += body.sites
    self._body.assumptions += body.assumptions

  def _cond(self, eqn: Any, index: Value, *args: Value) -> Sequence[Value]:
    branches, results = eqn.params["branches"], [v.aval for v in eqn.outvars]
    if index.unknown:
      if not _is_small(eqn):
        self._assume("the longest side of this branch is taken", index.unknown)
      self._adopt(self._walk_apart(max(branches, key=_weight), args))
      return [values.unknown(aval, index.unknown) for aval in results]
    if not index.parameters:
      return self.jaxpr(branches[int(self._compute([index])[index])], args)
    self.keep(args)
    bodies = [self._walk_apart(branch, args) for branch in branches]
    for number, body in enumerate(bodies):
      is_taken = functools.partial(lambda i, n: [(i == n).astype(np.int32)], n=number)
      self._adopt(body, *values.apply(is_taken, [index], [loops.COUNT]))
    return [
      values.apply(lambda *xs: [lax.select_n(*xs)], [index, *cases], [aval])[0]
      for aval, *cases in zip(results, *(body.results for body in bodies))
    ]

  def _iteration(
    self,
    jaxpr: Any,
    loop: Loop,
    consts: Sequence[Value],
    inits: Sequence[Value],
    xs: Sequence[Value] = (),
  ) -> tuple[_Body, list[Value], list[Value]]:
    """Walks a loop's body. Returns it with its carry and rows, which are parameters if known."""

    def inside(x: Value, shape: tuple[int, ...], unknown: str) -> Value:
      like = jax.ShapeDtypeStruct(shape, x.dtype)
      return values.unknown(like, unknown) if unknown else values.parameter(like, loop)

    self.keep([*consts, *inits, *xs])
    reasons = [x.unknown or self._too_costly(x) for x in inits]
    while True:  # A carry is known only if it stays so.
      carry = [inside(x, x.shape, reason) for x, reason in zip(inits, reasons)]
      rows = [inside(x, x.shape[1:], x.unknown) for x in xs]
      with self._apart() as body:
        for x, row in zip(xs, rows):
          self.record("dynamic_slice", [x], [row], None)
        body.results = self.jaxpr(jaxpr, [*consts, *carry, *rows])
        self.keep(body.results)
      before, reasons = reasons, [r or x.unknown for r, x in zip(reasons, body.results)]
      if before == reasons:
        return body, carry, rows

  def _too_costly(self, carry: Value) -> str:
    """Activations would be computed with the integers beside them, so they are left unknown."""
    is_data = jnp.issubdtype(carry.dtype, jnp.inexact) and math.prod(carry.shape) > _SMALL
    return f"floats that the loop at {self._place} carries" * is_data

  def _scan(self, eqn: Any, args: list[Value]) -> list[Value]:
    params = jaxprs.respelled(eqn).params
    consts, inits, xs = loops.split(args, params["num_consts"], params["num_carry"])
    loop = Loop(eqn.params["length"])
    body, carry, rows = self._iteration(eqn.params["jaxpr"], loop, consts, inits, xs)
    scan = loops.Scan(
      loop, inits, carry, body.results[: len(inits)], xs, rows, eqn.params["reverse"]
    )
    self._repeat(body, scan)
    return [*scan.finals(), *(scan.stacked(y) for y in body.results[len(inits) :])]

  def _repeat(self, body: _Body, scan: loops.Scan) -> None:
    for site in body.sites:
      site.leave(scan)
    self._adopt(body)

  def _while(self, eqn: Any, args: list[Value]) -> Sequence[Value]:
    params, loop = eqn.params, Loop(0)
    split, first = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    consts, inits = args[split:first], args[first:]
    body, carry, _ = self._iteration(params["body_jaxpr"], loop, consts, inits)
    (goes_on,) = self._walk_apart(params["cond_jaxpr"], [*args[:split], *carry]).results
    trips, finals = loops.Scan(loop, inits, carry, body.results).as_while(goes_on)
    if trips.unknown and not _is_small(eqn):
      self._assume("this loop runs once", trips.unknown)
    if not any(loop in x.value.parameters for site in body.sites for x in site.held):
      self._adopt(body, None if trips.unknown else trips)
    elif trips.parameters:  # Its iterations cannot be stacked, since their number varies.
      reason = f"the iteration of the loop at {self._place}"
      carry = [values.unknown(x, reason) for x in inits]
      self._adopt(self._walk_apart(params["body_jaxpr"], [*consts, *carry]), trips)
    else:
      loop = Loop(1 if trips.unknown else int(self._compute([trips])[trips]))
      body, carry, _ = self._iteration(params["body_jaxpr"], loop, consts, inits)
      self._repeat(body, loops.Scan(loop, inits, carry, body.results))
    return finals

  # The end.

  def finish(self) -> Program:
    live = xla.live([op for site in self._body.sites for op in site.operations])
    for site in self._body.sites:
      site.operations = [op for op in site.operations if op in live]
    self._body.sites = [site for site in self._body.sites if site.operations]
    held = [x.value for site in self._body.sites for x in site.held]
    known = self._compute([x for x in held if not x.unknown])
    launches, operations, assumptions = [], [], self._body.assumptions
    for site in self._body.sites:
      counts = site.counts(known)
      operations += [dataclasses.replace(op, count=float(counts.sum())) for op in site.operations]
      own, assumed = site.launches(counts, known)
      launches += own
      assumptions += assumed
    operations.sort(key=lambda op: op.serial)
    return Program(launches, operations, list(dict.fromkeys(assumptions)))


def _bind(eqn: Any, *arrays: Any) -> Sequence[Any]:
  """On one device, outside any mesh."""
  params = {k: None if k in ("sharding", "out_sharding") else v for k, v in eqn.params.items()}
  results = programs.bind(eqn.primitive, arrays, params)
  return results if eqn.primitive.multiple_results else [results]


def _inner_equations(eqn: Any) -> Iterator[Any]:
  for jaxpr in core.jaxprs_in_params(eqn.params):
    yield from calls.equations(jaxpr)


def _equations_in(eqn: Any, primitives: Mapping[Any, Any]) -> bool:
  return any(inner.primitive in primitives for inner in _inner_equations(eqn))


def _weight(jaxpr: Any) -> tuple[int, int]:
  """A rough measure of time, to compare branches: their kernels, and then their elements."""
  eqns = list(calls.equations(jaxpr))
  sizes = [math.prod(getattr(v.aval, "shape", ())) for eqn in eqns for v in eqn.outvars]
  return sum(eqn.primitive in hook.FRONTENDS for eqn in eqns), sum(sizes)


def _is_small(eqn: Any) -> bool:
  return all(_weight(jaxpr) <= (0, _SMALL) for jaxpr in core.jaxprs_in_params(eqn.params))
