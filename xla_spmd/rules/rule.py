"""What a sharding rule is, and the table from primitive to rule.

`planner/program.h` explains factors. A rule function looks at an operation's types and parameters,
and returns either its factors with the code that each device runs, or an equivalent JAX function to
partition in its place.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from smalti.jaxlib_ext.arrays import geometry
from smalti.jaxlib_ext.jaxprs import grids
from smalti.xla_spmd.device.collectives import Group
from smalti.xla_spmd.device.elements import is_narrow_float
from smalti.xla_spmd.jaxprs import evaluate
from smalti.xla_spmd.planner._planner import Fill, Padding, Priority, Reduction


@dataclasses.dataclass(frozen=True)
class Factor:
  size: int
  reduction: Reduction = Reduction.NONE
  # The rule's own code calls collectives when this factor is sharded.
  communicates: bool = False


@dataclasses.dataclass(frozen=True)
class Dim:
  """A dimension that follows a factor. The fields are those of `Dim` in `planner/program.h`."""

  factor: int
  scale: int = 1
  offset: int = 0
  halo: int = 0
  reversed: bool = False
  segments: tuple[tuple[int, int, int], ...] = ()
  fill: Fill = Fill.ANY
  lends: bool = False


# None stands for a dimension that the op needs whole.
Dims = Sequence[Dim | None]


@dataclasses.dataclass(frozen=True)
class Split:
  """How one factor is spread over devices."""

  group: Group
  size: int  # Of the whole factor.

  @property
  def chunk(self) -> int:
    """How many steps each shard has room for."""
    return -(-self.size // self.group.size)

  @property
  def last(self) -> int:
    """The last shard that is not empty."""
    return max(0, self.size - 1) // max(1, self.chunk)

  @property
  def sharded(self) -> bool:
    return self.group.size > 1

  def start(self) -> jax.Array:
    """The first step of the factor on this device."""
    return self.group.index() * np.int32(self.chunk)


@dataclasses.dataclass(frozen=True)
class Site:
  """One op, as its rule's code sees it on one device."""

  eqn: JaxprEqn
  splits: Sequence[Split]  # One for each factor.
  shapes: Sequence[tuple[int, ...]]  # The local shape of each result.
  all_devices: Group

  def partial_dtype(self, summed: Iterable[int]) -> Any:
    """The result's dtype, or f32 for a narrow float if one of the factors `summed` is sharded.

    The plan adds the partial sums, and rounds only their total.
    """
    aval: Any = self.eqn.outvars[0].aval
    is_partial = any(self.splits[factor].sharded for factor in summed)
    return np.dtype(np.float32) if is_partial and is_narrow_float(aval.dtype) else aval.dtype

  def bind(self, *operands: Any, **changes: Any) -> list[jax.Array]:
    """Applies the op's own primitive, with some of its parameters changed."""
    return evaluate.bind(self.eqn, operands, changes)


@dataclasses.dataclass(frozen=True)
class Expansion:
  """A function of the operands to partition instead."""

  function: Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
  factors: Sequence[Factor]
  tensors: Sequence[Dims]  # The operands, then the results.
  # Maps local operands to local results. A dimension's window applies only if it is sharded.
  lower: Callable[..., Sequence[Any]] = Site.bind
  priority: Priority = Priority.PASS_THROUGH
  padding: Padding = Padding.SCRAMBLES
  # Why some dimensions have no factor, if the user should hear when that costs them a sharding.
  limits: str = ""
  # Given how a plan shards each operand and result, a function to partition instead, if any.
  rewrite: Callable[[Sequence[jax.P]], Expansion | None] | None = None


@dataclasses.dataclass(frozen=True)
class Target:
  """What a program is partitioned for."""

  mesh: geometry.AnyMesh  # Its axes are automatic.
  platform: str
  analyze_kernel: grids.Analysis | None  # Without it, every kernel is replicated.


@dataclasses.dataclass(frozen=True)
class Operation:
  """All that a rule may depend on. Equal operations share one rule."""

  name: str
  params: Mapping[str, Any]
  operands: Sequence[Any]  # Abstract values.
  results: Sequence[Any]
  # For a rule registered with `reads_indices`: the operands that are small integer constants.
  constants: Sequence[np.ndarray | None]
  target: Target


RuleFunction = Callable[[Operation], Rule | Expansion]

RULES: dict[str, RuleFunction] = {}
READS_INDICES: set[str] = set()


def register(*names: str, reads_indices: bool = False) -> Callable[[RuleFunction], RuleFunction]:
  def decorate(function: RuleFunction) -> RuleFunction:
    RULES.update(dict.fromkeys(names, function))
    if reads_indices:
      READS_INDICES.update(names)
    return function

  return decorate


def factors_of(shape: Sequence[int]) -> list[Factor]:
  return [Factor(size) for size in shape]


def communicating(shape: Sequence[int], axes: Sequence[int]) -> list[Factor]:
  """`factors_of`, for a rule whose own code combines the shards along `axes`."""
  return [Factor(size, communicates=d in axes) for d, size in enumerate(shape)]


def dims_of(rank: int) -> list[Dim | None]:
  """Dimension d follows factor d."""
  return [Dim(d) for d in range(rank)]


def add_factor(factors: list[Factor], factor: Factor) -> int:
  factors.append(factor)
  return len(factors) - 1


def shape_of(aval: Any) -> tuple[int, ...]:
  return getattr(aval, "shape", ())  # A token has none.


def whole_tensors(op: Operation) -> list[list[Dim | None]]:
  """The operands and results, with no dimension following a factor."""
  return [[None] * len(shape_of(aval)) for aval in (*op.operands, *op.results)]


def replicated(op: Operation, why: str, lower: Callable[..., Sequence[Any]] = Site.bind) -> Rule:
  """Every device runs the whole op."""
  return Rule((), whole_tensors(op), lower, limits=why)
