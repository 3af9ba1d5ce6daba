"""The driver that takes a jaxpr to tile IR, one rule a primitive, and checks what each returns."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal

from smalti.mosaic import ir
from smalti.mosaic.ir import errors
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import jaxprs, probe
from smalti.pallas.frontend import avals, locations, refs
from smalti.pallas.frontend.parameters import Parameters
from smalti.pallas.frontend.refs import transforms
from smalti.pallas.frontend.semantics import Semantics, Target

if TYPE_CHECKING:
  from smalti.pallas.frontend.interface import Interface

Lowered = ir.Value | refs.Ref
# Takes a Context, the lowered operands, and the equation's parameters by name. Returns a value,
# or a sequence of them for a primitive with multiple results.
Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

COMMON = "common"
COMPLEX = "complex"  # An equation that touches complex numbers may use no other rules.
# By dialect or target, then by the primitive's name. The rules of the kernel's dialect go first,
# then those of what the call behaves as, and then the common ones.
RULES: dict[str | Target, dict[str, Rule]] = collections.defaultdict(dict)
# By table: what imports more of its rules, for a primitive that it lacks.
LOADERS: dict[str | Target, list[Callable[[], None]]] = collections.defaultdict(list)
# By dialect: what applies JAX's transforms to a ref. A dialect may have transforms of its own.
RESOLVERS: dict[str, Callable[[Context, Any, Sequence[Any]], refs.Ref]] = {
  COMMON: transforms.resolve
}

_NO_RULE = "Smalti has no rule for this primitive on these types"
_WHY_NO_RULE = {
  name: reason
  for names, reason in {
    "pallas_call": "a kernel cannot launch another; call the inner kernel's function on refs",
    "psum psum_invariant pmax pmin all_gather all_to_all ppermute reduce_scatter": (
      "a collective belongs outside the kernel; inside, use remote copies"
    ),
  }.items()
  for name in names.split()
}


def rule(
  *primitives: str,
  dialect: str | Target = COMMON,
  takes: str = "",
  ignores: str = "",
  assumes: Mapping[str, Any] | None = None,
) -> Callable[[_R], _R]:
  """Enters a function as the rule of `primitives`. An equation with any other parameter is refused.

  The function's keyword-only parameters are those that it uses. One that only some releases of JAX
  have gets a default.

  Args:
    takes: The names, between spaces, of the parameters that its `**params` gathers.
    ignores: The names of those that cannot change the result. They need not be present.
    assumes: Those that it is right for at one value only, with that value. Nor need these be.
  """

  def register(function: _R) -> _R:
    known = Parameters.of(function, takes, ignores, assumes or {})

    @functools.wraps(function)
    def checked(ctx: Context, *args: Lowered, **params: Any) -> Any:
      return function(ctx, *args, **known.select(params))

    for name in primitives:
      if RULES[dialect].setdefault(name, checked) is not checked:
        raise errors.CompilerBug(f"`{name}` has two {dialect} rules")
    return function

  return register


def _rule_in(table: str | Target, name: str) -> Rule | None:
  for load in LOADERS[table]:
    if name not in RULES[table]:
      load()
  return RULES[table].get(name)


def common_rule(name: str) -> Rule:
  return _rule_in(COMMON, name) or RULES[COMMON][name]


@dataclasses.dataclass(frozen=True)
class Context:
  """What a rule may know: where it stands in the kernel, and its equation."""

  b: Builder
  interface: Interface
  dialect: str = COMMON
  program_ids: Sequence[ir.Value] = ()
  num_programs: Sequence[ir.Value] = ()
  axis_indices: Mapping[Hashable, ir.Value] = dataclasses.field(default_factory=dict)
  axis_sizes: Mapping[Hashable, Any] = dataclasses.field(default_factory=dict)  # Ints, if static.
  # What rules keep for each other within a scope, each under a key of its own.
  state: Mapping[Hashable, Any] = dataclasses.field(default_factory=dict)
  eqn: Any = None
  synthetic: bool = False  # Whether a rule made the jaxpr, so that its lines are not the user's.

  def replace(self, **changes: Any) -> Context:
    return dataclasses.replace(self, **changes)

  @property
  def semantics(self) -> Semantics:
    return self.interface.semantics

  @property
  def in_avals(self) -> list[avals.Aval]:
    return [v.aval for v in self.eqn.invars]

  @property
  def out_avals(self) -> list[avals.Aval]:
    return [v.aval for v in self.eqn.outvars]

  @property
  def out(self) -> ir.Tile:
    """The type of the equation's first result."""
    return avals.tile_type(self.eqn.outvars[0].aval)

  def window(self, ref: Any, applied: Sequence[Any] | None) -> refs.Ref:
    """What a load or store reaches of `ref`, after the transforms that JAX has `applied`."""
    target = RESOLVERS[self.dialect](self, ref, applied or ())
    if target.sizes != target.shape:
      raise avals.Unsupported("only a TPU's copy can take a slice whose size is not static")
    return target

  def lower(self, jaxpr: Any, *args: Lowered) -> list[Any]:
    """Lowers `jaxpr` here. `args` are its inputs, after any constants that it has no value for."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    consts = jaxprs.constants_of(jaxpr) if len(args) < len(inputs) else ()
    bound = [constant(self.b, c, v.aval) for c, v in zip(consts, inputs)]
    env: dict[Any, Lowered] = dict(zip(inputs, [*bound, *args], strict=True))

    def read(atom: Any) -> Lowered:
      is_literal = isinstance(atom, Literal)
      return constant(self.b, atom.val, atom.aval) if is_literal else env[atom]

    outer = self.b.loc
    for eqn in map(jaxprs.respelled, jaxpr.eqns):
      self.b.loc = locations.of_equation(
        None if self.synthetic else eqn.source_info.traceback, outer
      )
      env.update(zip(eqn.outvars, self.replace(eqn=eqn)._lower_equation(read)))
    self.b.loc = outer
    return [read(atom) for atom in jaxpr.outvars]

  def trace(
    self, function: Callable[..., Any], *args: Lowered, types: Sequence[avals.Aval] | None = None
  ) -> Any:
    """Lowers a JAX function of `args` in place of the equation, and returns as its rule would.

    `args` have the types of the equation's first operands unless `types` says otherwise.
    """
    types = self.in_avals[: len(args)] if types is None else types
    results = self.call(function, *args, types=types)
    return results if self.eqn.primitive.multiple_results else results[0]

  def call(
    self, function: Callable[..., Any], *args: Lowered, types: Sequence[avals.Aval] | None = None
  ) -> list[Any]:
    """Lowers a JAX function of `args`, which are plain arrays unless `types` says otherwise."""
    if types is None:
      types = [jax.core.ShapedArray(x.shape, x.dtype.numpy) for x in args]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
      jaxpr = jax.make_jaxpr(function)(*types)
    return self.replace(synthetic=True).lower(jaxpr, *args)

  def lower_commonly(self, *args: Lowered) -> Any:
    """Applies the equation's common rule to `args`, for a rule that only adjusts it."""
    return common_rule(jaxprs.name_of(self.eqn.primitive))(self, *args, **self._params)

  @property
  def _params(self) -> dict[str, Any]:
    return {key: _plain_integers(value) for key, value in self.eqn.params.items()}

  def _find_rule(self, name: str) -> Rule:
    tables: list[str | Target] = [] if self.dialect == COMMON else [self.dialect]
    # A jaxpr that a rule has made counts on the meaning that `jax.lax` gives each primitive.
    tables += [COMMON] if self.synthetic else [self.semantics.target, COMMON]
    if any(map(avals.is_complex, (*self.in_avals, *self.out_avals))):
      tables = [COMPLEX]
    for table in tables:
      if found := _rule_in(table, name):
        return found
    raise avals.Unsupported(_WHY_NO_RULE.get(name, _NO_RULE))

  def _lower_equation(self, read: Callable[[Any], Lowered]) -> Sequence[Lowered]:
    eqn, loc = self.eqn, self.b.loc
    name = jaxprs.name_of(eqn.primitive)
    try:
      found = self._find_rule(name)
      results = found(self, *map(read, eqn.invars), **self._params)
      return self._checked(results if eqn.primitive.multiple_results else [results], found)
    except (avals.Unsupported, probe.Absent) as reason:
      operands, outputs = (
        ", ".join(aval.str_short(short_dtypes=True) for aval in side)
        for side in (self.in_avals, self.out_avals)
      )
      raise unsupported(f"`{name}` ({operands}) -> ({outputs})", loc, str(reason)) from None

  def _checked(self, results: Any, found: Rule) -> Sequence[Lowered]:
    def fail(complaint: str) -> errors.CompilerBug:
      function = getattr(found, "__name__", found)
      return errors.CompilerBug(
        f"The rule `{function}` for `{self.eqn.primitive.name}` returned {complaint}, "
        f"while lowering {self.b.loc}."
      )

    if not isinstance(results, (list, tuple)):
      raise fail(f"{_kind(results)} in place of a sequence of values")
    if len(results) != len(self.eqn.outvars):
      raise fail(f"{len(results)} results in place of {len(self.eqn.outvars)}")
    for result, aval in zip(results, self.out_avals):
      is_value = isinstance(result, ir.Value) and not result.is_ref
      if not (isinstance(result, refs.Ref) if avals.is_ref(aval) else is_value):
        raise fail(f"{_kind(result)} in place of a {'ref' if avals.is_ref(aval) else 'value'}")
      if avals.is_ref(aval) and aval in self.in_avals:
        continue  # It passes through. Some releases of JAX type a GPU's ref by its tiles.
      want = avals.tile_type(aval)
      if result.shape != want.shape:
        raise fail(f"the shape {result.shape} in place of {want.shape}")
      if result.dtype is not want.dtype:
        raise fail(f"the dtype {result.dtype} in place of {want.dtype}")
    return results


def _plain_integers(param: Any) -> Any:
  """JAX passes on the NumPy integers that it is given, and rules know what is static by `int`."""
  if type(param) is tuple:
    return tuple(map(_plain_integers, param))
  return int(param) if isinstance(param, np.integer) else param


def _kind(thing: object) -> str:
  if isinstance(thing, ir.Op):
    return f"the operation `{thing.mnemonic}`"
  return f"a {thing.type}" if isinstance(thing, ir.Value) else f"a {type(thing).__name__}"


def unsupported(what: str, loc: errors.Location, reason: str) -> errors.UnsupportedError:
  return errors.UnsupportedError(f"Cannot compile {what} at {loc}: {reason}.")


def constant(b: Builder, value: Any, aval: avals.Aval) -> ir.Value:
  type = avals.tile_type(aval)
  if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
    value = jax.random.key_data(value)
  elif avals.is_complex(aval):
    value = np.stack([np.real(value), np.imag(value)], -1)
  if not type.shape:
    return b.const(value, type.dtype)
  array = np.asarray(value).astype(type.dtype.numpy)
  if array.size == 0 or array.tobytes() == array.flat[0].tobytes() * array.size:
    return b.const(array.flat[0] if array.size else 0, type.dtype, type.shape)
  return b.load(b.table(array, type.dtype))


def traced(*primitives: str, **options: Any) -> Callable[[Callable[..., Any]], Rule]:
  """Makes a rule of a JAX function of the operands and parameters, with the options of `rule`."""

  def register(function: Callable[..., Any]) -> Rule:
    @rule(*primitives, **options)
    @functools.wraps(function)
    def lower(ctx: Context, *args: Lowered, **params: Any) -> Any:
      return ctx.trace(functools.partial(function, **params), *args)

    return lower

  return register
