"""Equations that hold other equations or state shardings: calls, control flow and constraints.

A loop or branch joins the flat graph behind a marker, with an edge for each value that enters or
leaves it. Propagation then flows through it as through any other op. Conditions are replicated, so
all devices take the same path and may communicate on it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd import elements, evaluate, jax_internals, rule, source_lines
from smalti.xla_spmd.graph import Atom, Graph, Node
from smalti.xla_spmd.rule import Dim, Factor, Rule, Site

if TYPE_CHECKING:
  from smalti.xla_spmd.importer import Importer
  from smalti.xla_spmd.replay import Machine

type Handler = Callable[["Importer", JaxprEqn, list[Atom]], Sequence[Atom]]

HANDLERS: dict[str, Handler] = {}

# The primitive that a partitioned function becomes under a JAX transformation.
PARTITIONED_CALL = "smalti_partition"


def _handles(*names: str) -> Callable[[Handler], Handler]:
  def decorate(handler: Handler) -> Handler:
    HANDLERS.update(dict.fromkeys(names, handler))
    return handler

  return decorate


@contextlib.contextmanager
def _inside(graph: Graph, marker: Node) -> Iterator[list[Node]]:
  """Collects new ops in a block of their own."""
  outer = graph.block, graph.parent
  graph.block, graph.parent = [], marker.index
  yield graph.block
  graph.block, graph.parent = outer


def _results(edges: Sequence[Node]) -> list[Atom]:
  return [edge.results[0] for edge in edges]


def _tied(graph: Graph, atoms: Sequence[Atom], leaders: Sequence[Node]) -> list[Node]:
  return [graph.edge(atom, tie=edge.results[0]) for atom, edge in zip(atoms, leaders, strict=True)]


def _exits(graph: Graph, edges: Sequence[Node], eqn: JaxprEqn) -> list[Node]:
  return [graph.edge(e.results[0], v.aval, follows=True) for e, v in zip(edges, eqn.outvars)]


def _constrained(importer: "Importer", eqn: JaxprEqn, atom: Atom, sharding: Any) -> Atom:
  graph = importer.graph
  rank = len(graph.shape(atom))
  if not isinstance(sharding, jax.NamedSharding):
    whole = isinstance(sharding, jax.sharding.Sharding) and sharding.is_fully_replicated
    return graph.constrain(atom, [()] * rank) if whole else atom
  for name in (name for entry in sharding.spec for name in geometry.axis_names(entry)):
    if sharding.mesh.shape[name] != graph.mesh.shape.get(name):
      raise ValueError(
        f"{source_lines.describe(graph.origin)}: {eqn.primitive.name} uses the axis {name!r} of "
        f"the mesh {dict(sharding.mesh.shape)}, but the function is partitioned over "
        f"{dict(graph.mesh.shape)}"
      )
  return graph.constrain(atom, graph.pins_of(sharding.spec, rank))


@_handles("sharding_constraint")
def _constraint(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  return [_constrained(importer, eqn, args[0], eqn.params["sharding"])]


@_handles("reshard")
def _reshard(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """It speaks of explicit axes only. Without any, it is one that JAX inserted to align types."""
  sharding = eqn.params["dst_sharding"]
  explicit = jax.sharding.AxisType.Explicit in sharding.mesh.axis_types
  return [_constrained(importer, eqn, args[0], sharding)] if explicit else args


@_handles("device_put")
def _device_put(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  return [_constrained(importer, eqn, *pair) for pair in zip(args, eqn.params["devices"])]


@_handles(*evaluate.CALLS, PARTITIONED_CALL)
def _call(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """Derivatives are taken before partitioning, so custom ones are of no more use here."""
  return importer.inline(eqn.params[evaluate.CALLS.get(eqn.primitive.name, "call_jaxpr")], args)


@_handles("jit")
def _jit(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  args = [_constrained(importer, eqn, *pair) for pair in zip(args, eqn.params["in_shardings"])]
  results = importer.inline(eqn.params["jaxpr"], args)
  return [_constrained(importer, eqn, *pair) for pair in zip(results, eqn.params["out_shardings"])]


@_handles("custom_linear_solve")
def _linear_solve(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  counts = eqn.params["const_lengths"]
  consts = args[counts.matvec + counts.vecmat :][: counts.solve]
  return importer.inline(eqn.params["jaxprs"].solve, consts + args[sum(counts) :])


@_handles("optimization_barrier")
def _barrier(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  graph = importer.graph
  marker = graph.marker(eqn)
  edges = [graph.edge(atom) for atom in args]
  marker.run = lambda m: m.define_all(edges, lax.optimization_barrier(m.operands(edges)))
  return _results(edges)


@_handles("remat2")
def _remat(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """A barrier keeps XLA from merging the recomputation with the forward pass."""
  guards = eqn.params["prevent_cse"] if eqn.params["differentiated"] else False
  guards = [guards] * len(args) if isinstance(guards, bool) else guards
  guarded = [
    n
    for n, guard in enumerate(guards)
    if guard and isinstance(importer.graph.aval(args[n]), jax.core.ShapedArray)
  ]
  for n, atom in zip(guarded, _barrier(importer, eqn, [args[n] for n in guarded])):
    args[n] = atom
  return importer.inline(eqn.params["jaxpr"], args)


@_handles("cond")
def _cond(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  graph = importer.graph
  marker, index = graph.marker(eqn), graph.edge(args[0])
  branches: list[tuple[list[Node], list[Node]]] = []
  for jaxpr in eqn.params["branches"]:
    with _inside(graph, marker) as block:
      results = importer.inline(jaxpr, args[1:])
      yields = _tied(graph, results, branches[0][1]) if branches else [*map(graph.edge, results)]
    branches.append((block, yields))
  exits = _exits(graph, branches[0][1], eqn)

  def run(m: "Machine") -> None:
    functions = [lambda b=branch: m.call([], [], *b) for branch in branches]
    m.define_all(exits, jax_internals.switch_like(eqn, m.operand(index), functions))

  marker.run = run
  return _results(exits)


def _loop_while_any(eqn: JaxprEqn, *args: Any) -> list[Any]:
  """A vmapped while loop, as one with a scalar condition."""
  cond_consts, body_consts, carry = evaluate.while_parts(eqn, list(args))

  def going(carry: list[Any]) -> Any:
    return evaluate.run(eqn.params["cond_jaxpr"], cond_consts + carry)[0]

  def body(carry: list[Any]) -> list[Any]:
    results = evaluate.run(eqn.params["body_jaxpr"], body_consts + carry)
    return [elements.select(going(carry), new, old) for new, old in zip(results, carry)]

  return lax.while_loop(lambda carry: jnp.any(going(carry)), body, carry)


@_handles("while")
def _while(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  if eqn.params["cond_jaxpr"].out_avals[0].shape:
    return importer.expand(lambda *xs: _loop_while_any(eqn, *xs), eqn, args)
  graph = importer.graph
  cond_consts, body_consts, initial = evaluate.while_parts(eqn, args)
  marker = graph.marker(eqn)
  with _inside(graph, marker) as body:
    entries = [graph.edge(atom) for atom in initial]
    results = importer.inline(eqn.params["body_jaxpr"], body_consts + _results(entries))
    yields = _tied(graph, results, entries)
  with _inside(graph, marker) as test:
    tested = _tied(graph, initial, entries)
    (going,) = importer.inline(eqn.params["cond_jaxpr"], cond_consts + _results(tested))
    verdict = [graph.edge(going)]
  exits = _exits(graph, yields, eqn)

  def run(m: "Machine") -> None:
    final = lax.while_loop(
      lambda carry: m.call(tested, carry, test, verdict)[0],
      lambda carry: m.call(entries, carry, body, yields),
      m.operands(entries),
    )
    m.define_all(exits, final)

  marker.run = run
  return _results(exits)


@_handles("scan")
def _scan(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> Sequence[Atom]:
  graph, jaxpr = importer.graph, eqn.params["jaxpr"]
  if eqn in importer.mapped:
    return graph.op(_map_rule(eqn), eqn, args).results
  consts, initial, xs = evaluate.scan_parts(eqn, args)
  if xs and not initial and _is_self_contained(jaxpr):
    importer.mappable.append((eqn, args))
  marker = graph.marker(eqn)
  with _inside(graph, marker) as body:
    entries = [graph.edge(atom) for atom in initial]
    rows = [graph.edge(x, aval) for x, aval in zip(xs, jaxpr.in_avals[len(args) - len(xs) :])]
    results = importer.inline(jaxpr, consts + _results(entries + rows))
    yields = _tied(graph, results[: len(initial)], entries)
    yields += map(graph.edge, results[len(initial) :])
  exits = _exits(graph, yields, eqn)

  def run(m: "Machine") -> None:
    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
      results = m.call(entries + rows, carry + row, body, yields)
      return results[: len(carry)], results[len(carry) :]

    m.define_all(exits, evaluate.scan_like(eqn, step, m.operands(entries), m.operands(rows)))

  marker.run = run
  return _results(exits)


def _is_self_contained(jaxpr: Jaxpr) -> bool:
  """Whether one device can run `jaxpr` with no regard for the others."""
  spanning = ("sharding_constraint", "shard_map", "device_put", PARTITIONED_CALL)
  names = (eqn.primitive.name for eqn in evaluate.equations(jaxpr))
  return not jaxpr.effects and not any(name in spanning for name in names)


def _map_rule(eqn: JaxprEqn) -> Rule:
  """A scan with no carry, as `lax.map` makes: each device runs its own steps, whole."""
  jaxpr, length = eqn.params["jaxpr"], eqn.params["length"]
  num_consts, _ = jax_internals.scan_counts(eqn)

  def lower(site: Site, *args: Any) -> list[Any]:
    consts, xs, (split,) = args[:num_consts], args[num_consts:], site.splits

    def step(_: None, row: tuple[Any, ...]) -> tuple[None, list[Any]]:
      return None, lax.cond(
        row[0] < length,
        lambda: evaluate.run(jaxpr, [*consts, *row[1:]]),
        lambda: [elements.zeros(aval.shape, aval.dtype) for aval in jaxpr.out_avals],
      )

    return lax.scan(step, None, (elements.positions((split.chunk,), 0, split.start()), *xs))[1]

  avals = [*jaxpr.in_avals, *jaxpr.out_avals]
  tensors = [
    [Dim(0)] * (n >= num_consts) + [None] * len(rule.shape_of(aval)) for n, aval in enumerate(avals)
  ]
  return Rule([Factor(length)], tensors, lower)


@_handles("shard_map")
def _shard_map(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """The body is per-device code already, and runs as it is."""
  graph, params = importer.graph, eqn.params
  if params["mesh"].shape_tuple != graph.mesh.shape_tuple:
    raise ValueError(
      f"{source_lines.describe(graph.origin)}: shard_map is over the mesh "
      f"{dict(params['mesh'].shape)}, but the function is partitioned over {dict(graph.mesh.shape)}"
    )
  marker = graph.marker(eqn)
  entries = [
    graph.edge(atom, pins=graph.pins_of(spec, len(graph.shape(atom))))
    for atom, spec in zip(args, params["in_specs"])
  ]
  exits = [
    graph.source(var.aval, graph.pins_of(spec, len(rule.shape_of(var.aval))))
    for var, spec in zip(eqn.outvars, params["out_specs"])
  ]

  def untyped(inner: JaxprEqn, args: list[Any]) -> Sequence[Any] | None:
    """The partitioned program does not track on which axes its values vary."""
    match inner.primitive.name:
      case "pvary" | "sharding_constraint":
        return args
      case "psum_invariant":
        return lax.psum(args, inner.params["axes"])
    return None

  marker.run = lambda m: m.define_all(
    exits, evaluate.run(params["jaxpr"], m.operands(entries), untyped)
  )
  return _results(exits)
