"""Flattens a kernel's jaxpr to the equations that the chip's compiler will see.

The rules read the jaxpr and not the tile IR, which has forgotten what the author called for and
knows more than that compiler does. They then hold for kernels that Smalti cannot run, too.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from smalti.jaxlib_ext.jaxprs import calls
from smalti.pallas.check import formulas, places, scalars
from smalti.pallas.check.calls import Call
from smalti.pallas.check.scalars import Scalar
from smalti.pallas.compat import indexing, jaxprs, launches, pipelines, sparsecore, unions
from smalti.pallas.frontend import avals, names
from smalti.pallas.report.diagnostics import Place


@dataclasses.dataclass(eq=False)
class Ref:
  """An argument of the kernel, or an allocation."""

  name: str
  aval: avals.Aval
  place: Place
  is_needed: bool = False  # Whether it is read, other than for a value that was just stored.
  slots: int = 1  # A pipeline's buffers lie along the first dimension.

  @property
  def tpu_space(self) -> str:
    return avals.memory_space(self.aval).replace("default", "vmem")


Known = Scalar | Ref  # Of an array nothing is known, as of `Scalar()`.


@dataclasses.dataclass(frozen=True)
class Step:
  eqn: Any
  operands: Sequence[Known]
  place: Place
  is_reached: bool  # False in a branch that the compiler may fold away.
  guards: tuple[formulas.Guard, ...]
  in_loop: bool

  def runs(self, at: formulas.Position) -> bool | None:
    """None if more than the position decides."""
    verdicts = [guard.holds(at) for guard in self.guards]
    return False if False in verdicts else None if None in verdicts else True

  @property
  def name(self) -> str:
    return jaxprs.name_of(self.eqn.primitive)

  @property
  def params(self) -> Mapping[str, Any]:
    return self.eqn.params


@dataclasses.dataclass(frozen=True)
class _Scope:
  """What the equations around one pass down to it."""

  place: Place
  is_reached: bool = True
  is_synthetic: bool = False  # Whether JAX made the jaxpr, so that its lines are not the author's.
  live: tuple[Ref, ...] = ()
  guards: tuple[formulas.Guard, ...] = ()
  in_loop: bool = False
  # The refs just written at static places, in the innermost branch or loop body.
  stored: set[Ref] = dataclasses.field(default_factory=set)

  def replace(self, **changes: Any) -> "_Scope":
    return dataclasses.replace(self, **changes)


class Body:
  """The live equations of a kernel, with what is known of their operands."""

  def __init__(self, call: Call) -> None:
    self._call = call
    self.steps: list[Step] = []
    self.arguments = _refs(call.jaxpr, call.place)
    self.scopes: list[tuple[Ref, ...]] = [()]  # Each set of allocations that is live together.
    known: list[Known] = [ref if avals.is_ref(ref.aval) else Scalar() for ref in self.arguments]
    self._visit(_Scope(call.place), call.jaxpr, known)

  def _visit(self, outer: _Scope, jaxpr: Any, args: Sequence[Known]) -> list[Known]:
    """`args` are the last inputs of `jaxpr`."""
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], args[::-1]))

    def read(atom: Any) -> Known:
      return _literal(atom.val) if isinstance(atom, Literal) else env.get(atom, Scalar())

    eqns, used = _live(jaxpr)
    for eqn in map(jaxprs.respelled, eqns):
      own = None if outer.is_synthetic else places.of_traceback(eqn.source_info.traceback)
      scope, operands = outer.replace(place=own or outer.place), list(map(read, eqn.invars))
      results = self._nested(scope, eqn, operands)
      if results is None:
        results = self._leaf(scope, eqn, operands, is_used=not used.isdisjoint(eqn.outvars))
      env.update(zip(eqn.outvars, results))
    return list(map(read, jaxpr.outvars))

  def _leaf(self, scope: _Scope, eqn: Any, operands: list[Known], is_used: bool) -> list[Known]:
    name = eqn.primitive.name
    if name == "sub" and eqn.invars[0] is eqn.invars[1]:
      return [Scalar.constant(0)]
    step = Step(eqn, operands, scope.place, scope.is_reached, scope.guards, scope.in_loop)
    self.steps.append(step)
    known = [x for x in operands if isinstance(x, Scalar)]
    if len(known) < len(operands):
      _note_access(step, scope.stored, is_used)
    elif name in ("program_id", "num_programs"):
      grid = getattr(self._call.grid_mapping, "grid", ())
      axis = eqn.params["axis"]
      if name == "num_programs":
        return [Scalar(vague=True)]
      return [Scalar(vague=grid[axis:][:1] == (1,), formula=formulas.Index(axis))]
    elif name == "axis_index":
      return [Scalar(formula=formulas.Index(self._axis(eqn.params["axis_name"])))]
    elif name == "broadcast_in_dim":
      return [known[0]]
    elif len(eqn.outvars) == 1 and getattr(eqn.outvars[0].aval, "shape", None) == ():
      formula = formulas.of(eqn, [x.formula for x in known])
      return [dataclasses.replace(scalars.apply(name, known, eqn.params), formula=formula)]
    return [
      Ref(name, v.aval, scope.place) if avals.is_ref(v.aval) else Scalar() for v in eqn.outvars
    ]

  def _axis(self, name: Any) -> Any:
    """A named axis of a `pallas_call`'s grid goes by its number, as `program_id` counts."""
    mapping = self._call.grid_mapping
    names = () if self._call.mesh is not None else launches.grid_names(mapping) or ()
    if name not in names:
      return name
    return [n for axis, n in enumerate(names) if axis not in mapping.vmapped_dims].index(name)

  def _nested(self, scope: _Scope, eqn: Any, args: list[Known]) -> list[Known] | None:
    """The results of an equation that holds jaxprs."""
    params = eqn.params
    match jaxprs.name_of(eqn.primitive):
      case name if name in calls.PRIMITIVES:
        return self._visit(scope, calls.body(params), args)
      case "cond":
        return self._cond(scope, params["branches"], *args)
      case "scan":
        return self._scan(scope, eqn, args)
      case "while":
        return self._while(scope, eqn, args)
      case "parallel_loop":
        return self._parallel_loop(scope, eqn, args)
      case "run_scoped":
        return self._run_scoped(scope, params["jaxpr"], args)
      case "run_state":
        states = _refs(params["jaxpr"], scope.place)
        refs: list[Known] = [x if isinstance(x, Ref) else state for x, state in zip(args, states)]
        self._visit(scope, params["jaxpr"], refs)
        return refs
      case "mpmd_map":
        return self._visit(scope, params["jaxprs"][0], args)
      case "emit_pipeline":
        return self._visit(scope.replace(is_synthetic=True), self._expanded(eqn), args)
      case "pipeline_body":
        body = pipelines.Body.of(params["jaxpr"], params["in_tree"], args)
        return self._pipeline_body(scope, params["jaxpr"], body)
    return None

  def _cond(
    self, scope: _Scope, branches: Sequence[Any], index: Known, *args: Known
  ) -> list[Known]:
    assert isinstance(index, Scalar)
    if index.value is not None:
      return self._visit(scope, branches[min(max(index.value, 0), len(branches) - 1)], args)
    inner = scope.replace(is_reached=scope.is_reached and not index.vague)
    guards = (formulas.Guard(index.formula, n, len(branches)) for n in range(len(branches)))
    scopes = (inner.replace(stored=set(), guards=(*scope.guards, guard)) for guard in guards)
    outcomes = zip(*(self._visit(each, b, args) for each, b in zip(scopes, branches)))
    # A branch that only picks among values from outside becomes a selection.
    picks = not any(branch.eqns for branch in branches)
    return [Scalar(vague=picks or index.vague or len(set(each)) == 1) for each in outcomes]

  def _scan(self, scope: _Scope, eqn: Any, args: list[Known]) -> list[Known]:
    params = eqn.params
    first = params["num_consts"]
    is_unrolled = not 0 < params["unroll"] < params["length"]
    varying = Scalar(vague=is_unrolled)
    carried: list[Known] = [x if isinstance(x, Ref) else varying for x in args[first:]]
    if params["length"]:
      inner = scope if is_unrolled else scope.replace(stored=set(), in_loop=True)
      self._visit(inner, params["jaxpr"], [*args[:first], *carried])
    return [varying] * len(eqn.outvars)

  def _while(self, scope: _Scope, eqn: Any, args: list[Known]) -> list[Known]:
    params = eqn.params
    split, first = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carried: list[Known] = [Scalar()] * len(eqn.outvars)
    self._visit(scope.replace(stored=set()), params["cond_jaxpr"], [*args[:split], *carried])
    inner = scope.replace(stored=set(), in_loop=True, guards=(*scope.guards, formulas.Guard(None)))
    self._visit(inner, params["body_jaxpr"], [*args[split:first], *carried])
    return carried

  def _parallel_loop(self, scope: _Scope, eqn: Any, args: list[Known]) -> list[Known]:
    loop = sparsecore.ParallelLoop.of(eqn.params["tree"], args)
    carried: list[Known] = [Scalar()] * len(loop.carry)
    inner = scope.replace(stored=set(), in_loop=True, guards=(*scope.guards, formulas.Guard(None)))
    self._visit(inner, eqn.params["jaxpr"], [*loop.consts, Scalar(), *carried])
    return carried

  def _run_scoped(self, scope: _Scope, jaxpr: Any, args: list[Known]) -> list[Known]:
    made = _refs(jaxpr, scope.place)[max(0, len(args) - len(jaxpr.constvars)) :]
    live = (*scope.live, *made)
    self.scopes.append(live)
    return self._visit(scope.replace(live=live), jaxpr, [*args, *made])

  def _expanded(self, eqn: Any) -> Any:
    if self._call.grid_mapping:
      axes, sizes = launches.grid_names(self._call.grid_mapping), self._call.grid_mapping.grid
    else:
      axes, sizes = zip(*self._call.mesh.shape.items())
    return pipelines.expand([v.aval for v in eqn.invars], eqn.params, axes, sizes)

  def _pipeline_body(self, scope: _Scope, jaxpr: Any, body: pipelines.Body) -> list[Known]:
    """The buffers that the pipeline has allocated take the names of the body's parameters."""
    refs = _refs(jaxpr, scope.place)[len(jaxpr.invars) - len(body.windows) :]
    for window, ref in zip(body.windows, refs):
      buffer = window.ref if isinstance(window, indexing.TransformedRef) else window
      if isinstance(buffer, Ref):
        buffer.is_needed = True
        if buffer in scope.live and buffer.place == scope.place:
          buffer.name = ref.name
          buffer.slots = buffer.aval.shape[0] if buffer.aval.ndim > ref.aval.ndim else 1
    args = [*body.scalars, *refs]
    return self._visit(scope.replace(is_synthetic=False), jaxpr, args)


def _literal(value: Any) -> Scalar:
  value = np.asarray(value)
  is_whole = not value.shape and value.dtype.kind in "biuf" and float(value).is_integer()
  return Scalar.constant(int(value)) if is_whole else Scalar(vague=True)


def _note_access(step: Step, stored: set[Ref], is_used: bool) -> None:
  """Updates `stored`, and which of the refs that `step` takes are needed."""
  indices = step.operands[2:] if step.name == "swap" else step.operands
  is_static = all(x.value is not None or x.vague for x in indices if isinstance(x, Scalar))
  is_read = is_used or step.name not in ("swap", "masked_swap")
  for ref in (x for x in step.operands if isinstance(x, Ref)):
    is_forwarded = step.name == "get" and is_static and ref in stored
    ref.is_needed |= is_read and not is_forwarded
    if step.name == "swap" and is_static:
      stored.add(ref)
    elif step.name == "swap":
      stored.discard(ref)


def _refs(jaxpr: Any, place: Place) -> list[Ref]:
  return [
    Ref(name, unions.storage_of(v.aval), place)
    for v, name in zip(jaxpr.invars, names.of_refs(jaxpr))
  ]


def _live(jaxpr: Any) -> tuple[list[Any], set[Any]]:
  """The equations that something depends on, and the variables that those use."""
  used, kept = {v for v in jaxpr.outvars if not isinstance(v, Literal)}, []
  for eqn in reversed(jaxpr.eqns):
    acts = not eqn.outvars or (eqn.effects and eqn.primitive.name not in ("get", "masked_load"))
    if acts or not used.isdisjoint(eqn.outvars):
      kept.append(eqn)
      used.update(v for v in eqn.invars if not isinstance(v, Literal))
  return kept[::-1], used
