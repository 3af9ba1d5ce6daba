"""Flattens a kernel's jaxpr to the equations that the chip's compiler will see.

The rules read the jaxpr and not the tile IR, which has forgotten what the author called for and
knows more than that compiler does. They then hold for kernels that Smalti cannot run, too.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from smalti.pallas import avals, jax_internals, names
from smalti.pallas.check import scalars
from smalti.pallas.check.calls import Call
from smalti.pallas.check.diagnostics import Place
from smalti.pallas.check.scalars import Scalar
from smalti.pallas.jax_internals import jax_core, state_types

_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(eq=False)
class Ref:
  """An argument of the kernel, or an allocation."""

  name: str
  aval: avals.Aval
  place: Place
  is_needed: bool = False  # Whether it is read, other than for a value that was just stored.
  slots: int = 1  # A pipeline's buffers lie along the first dimension.


Known = Scalar | Ref  # Of an array nothing is known, as of `Scalar()`.


@dataclasses.dataclass(frozen=True)
class Step:
  eqn: Any
  operands: Sequence[Known]
  place: Place
  is_reached: bool  # False in a branch that the compiler may fold away.

  @property
  def name(self) -> str:
    return self.eqn.primitive.name

  @property
  def params(self) -> Mapping[str, Any]:
    return self.eqn.params


class Body:
  """The live equations of a kernel, with what is known of their operands."""

  def __init__(self, call: Call) -> None:
    self._call = call
    self.steps: list[Step] = []
    self.arguments = _refs(call.jaxpr, call.place)
    self.scopes: list[tuple[Ref, ...]] = [()]  # Each set of allocations that is live together.
    self._live: tuple[Ref, ...] = ()
    self._stored: set[Ref] = set()  # At static places, in the innermost branch or loop body.
    self._place, self._is_reached, self._is_synthetic = call.place, True, False
    self._visit(call.jaxpr, [r if avals.is_ref(r.aval) else Scalar() for r in self.arguments])

  def _visit(self, jaxpr: Any, args: Sequence[Known], **changes: Any) -> list[Known]:
    """`args` are the last inputs of `jaxpr`. `changes` hold for the attributes meanwhile."""
    saved = {name: getattr(self, name) for name in (*changes, "_place")}
    vars(self).update(changes)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], args[::-1]))

    def read(atom: Any) -> Known:
      if not isinstance(atom, jax_core.Literal):
        return env.get(atom, Scalar())
      value = np.asarray(atom.val)
      is_whole = not value.shape and value.dtype.kind in "biuf" and float(value).is_integer()
      return Scalar.constant(int(value)) if is_whole else Scalar(vague=True)

    outer, (eqns, used) = self._place, _live(jaxpr)
    for eqn in eqns:
      own = None if self._is_synthetic else Place.of_traceback(eqn.source_info.traceback)
      self._place = own or outer
      operands = list(map(read, eqn.invars))
      results = self._nested(eqn, operands)
      if results is None:
        results = self._leaf(eqn, operands, is_used=not used.isdisjoint(eqn.outvars))
      env.update(zip(eqn.outvars, results))
    vars(self).update(saved)
    return list(map(read, jaxpr.outvars))

  def _leaf(self, eqn: Any, operands: list[Known], is_used: bool) -> list[Known]:
    name = eqn.primitive.name
    if name == "sub" and eqn.invars[0] is eqn.invars[1]:
      return [Scalar.constant(0)]
    self.steps.append(Step(eqn, operands, self._place, self._is_reached))
    known = [x for x in operands if isinstance(x, Scalar)]
    if len(known) == len(operands):
      if name in ("program_id", "num_programs"):
        grid = getattr(self._call.grid_mapping, "grid", ())
        return [Scalar(vague=name == "num_programs" or grid[eqn.params["axis"] :][:1] == (1,))]
      if name == "broadcast_in_dim":
        return [known[0]]
      if len(eqn.outvars) == 1 and getattr(eqn.outvars[0].aval, "shape", None) == ():
        return [scalars.apply(name, known, eqn.params)]
    is_static = all(x.value is not None or x.vague for x in known[name == "swap" :])
    for ref in (x for x in operands if isinstance(x, Ref)):
      is_read = is_used or name not in ("swap", "masked_swap")
      ref.is_needed |= is_read and not (name == "get" and is_static and ref in self._stored)
      if name == "swap":
        (self._stored.add if is_static else self._stored.discard)(ref)
    return [
      Ref(name, v.aval, self._place) if avals.is_ref(v.aval) else Scalar() for v in eqn.outvars
    ]

  def _nested(self, eqn: Any, args: list[Known]) -> list[Known] | None:
    """The results of an equation that holds jaxprs."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
      return self._visit(params.get("jaxpr") or params["call_jaxpr"], args)
    if name == "cond":
      return self._cond(params["branches"], *args)
    if name == "scan":
      first = len(params["ft_in"].unpack()[0])
      is_unrolled = not 0 < params["unroll"] < params["length"]
      carried: list[Known] = [
        x if isinstance(x, Ref) else Scalar(vague=is_unrolled) for x in args[first:]
      ]
      if params["length"]:
        stored = self._stored if is_unrolled else set()
        self._visit(params["jaxpr"], [*args[:first], *carried], _stored=stored)
      return [Scalar(vague=is_unrolled)] * len(eqn.outvars)
    if name == "while":
      split, first = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
      carried = [Scalar()] * len(eqn.outvars)
      self._visit(params["cond_jaxpr"], [*args[:split], *carried], _stored=set())
      self._visit(params["body_jaxpr"], [*args[split:first], *carried], _stored=set())
      return carried
    if name == "run_scoped":
      made = _refs(params["jaxpr"], self._place)
      made = made[max(0, len(args) - len(params["jaxpr"].constvars)) :]
      self.scopes.append((*self._live, *made))
      return self._visit(params["jaxpr"], [*args, *made], _live=self.scopes[-1])
    if name == "run_state":
      states = _refs(params["jaxpr"], self._place)
      refs: list[Known] = [x if isinstance(x, Ref) else state for x, state in zip(args, states)]
      self._visit(params["jaxpr"], refs)
      return refs
    if name == "mpmd_map":
      return self._visit(params["jaxprs"][0], args)
    if name == "emit_pipeline":
      return self._visit(self._expanded(eqn), args, _is_synthetic=True)
    if name == "pipeline_body":
      return self._pipeline_body(params["jaxpr"], *params["in_tree"].unflatten(args))
    return None

  def _cond(self, branches: Sequence[Any], index: Known, *args: Known) -> list[Known]:
    assert isinstance(index, Scalar)
    if index.value is not None:
      return self._visit(branches[min(max(index.value, 0), len(branches) - 1)], args)
    is_reached = self._is_reached and not index.vague
    outcomes = zip(*(self._visit(b, args, _is_reached=is_reached, _stored=set()) for b in branches))
    # A branch that only picks among values from outside becomes a selection.
    picks = not any(branch.eqns for branch in branches)
    return [Scalar(vague=picks or index.vague or len(set(each)) == 1) for each in outcomes]

  def _expanded(self, eqn: Any) -> Any:
    if self._call.grid_mapping:
      names, sizes = self._call.grid_mapping.grid_names, self._call.grid_mapping.grid
    else:
      names, sizes = zip(*self._call.mesh.shape.items())
    expand = jax_internals.tpu_pipeline().emit_pipeline_to_jaxpr
    return expand([v.aval for v in eqn.invars], grid_names=names, grid_sizes=sizes, **eqn.params)

  def _pipeline_body(self, jaxpr: Any, step: Any, consts: Any, windows: Any) -> list[Known]:
    refs = _refs(jaxpr, self._place)[len(jaxpr.invars) - len(windows) :]
    for window, ref in zip(windows, refs):
      buffer = window.ref if isinstance(window, state_types.TransformedRef) else window
      if isinstance(buffer, Ref):
        buffer.is_needed = True
        if buffer in self._live and buffer.place == self._place:
          buffer.name = ref.name
          buffer.slots = buffer.aval.shape[0] if buffer.aval.ndim > ref.aval.ndim else 1
    return self._visit(jaxpr, [*consts, *jax.tree.leaves(step), *refs], _is_synthetic=False)


def _refs(jaxpr: Any, place: Place) -> list[Ref]:
  return [Ref(name, v.aval, place) for v, name in zip(jaxpr.invars, names.of_refs(jaxpr))]


def _live(jaxpr: Any) -> tuple[list[Any], set[Any]]:
  """The equations that something depends on, and the variables that those use."""
  used, kept = {v for v in jaxpr.outvars if not isinstance(v, jax_core.Literal)}, []
  for eqn in reversed(jaxpr.eqns):
    acts = not eqn.outvars or (eqn.effects and eqn.primitive.name not in ("get", "masked_load"))
    if acts or not used.isdisjoint(eqn.outvars):
      kept.append(eqn)
      used.update(v for v in eqn.invars if not isinstance(v, jax_core.Literal))
  return kept[::-1], used
