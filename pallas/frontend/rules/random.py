"""Rules for random numbers: JAX's keys, bit for bit, and the TPU's stateful generator."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.ir.dtypes import U32, U64
from smalti.pallas.compat import decompositions
from smalti.pallas.frontend import arguments, avals, bit_fields, peers
from smalti.pallas.frontend.lowering import Context, rule, traced

Words = Sequence[ir.Value]

# The constants of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _xor(b: Builder, *xs: ir.Value | int) -> ir.Value:
  return functools.reduce(functools.partial(b.apply, "xor"), xs[2:], b.apply("xor", *xs[:2]))


def _threefry(b: Builder, key: Words, counter: Words) -> list[ir.Value]:
  schedule = [*key, _xor(b, *key, _THREEFRY_PARITY)]
  x, y = map(b.add, counter, key)
  for block in range(1, 6):
    for bits in _THREEFRY_ROTATIONS[(block - 1) % 2]:
      x = b.add(x, y)
      y = _xor(b, x, b.apply("or", b.apply("shl", y, bits), b.apply("shr_logical", y, 32 - bits)))
    x, y = b.add(x, schedule[block % 3]), b.add(y, b.add(schedule[(block + 1) % 3], block))
  return [x, y]


def _philox(b: Builder, key: Words, counter: Words) -> Words:
  x = counter
  for _ in range(10):
    (high0, low0), (high1, low1) = (
      (b.apply("mulhi", word, factor), b.mul(word, factor))
      for word, factor in zip(x[::2], _PHILOX_MULTIPLIERS)
    )
    x = [_xor(b, high1, x[1], key[0]), low1, _xor(b, high0, x[3], key[1]), low0]
    key = list(map(b.add, key, _PHILOX_KEY_STEPS))
  return x


def _positions(b: Builder, shape: ir.Shape) -> list[ir.Value]:
  """The high and low words of each element's place in row-major order."""
  wide = U32 if math.prod(shape) <= 1 << 32 else U64
  places = b.convert(b.ravel([b.iota(shape, d, wide) for d in range(len(shape))], shape), wide)
  if wide is U32:
    return [b.const(0, U32, shape), places]
  return [bit_fields.unpack(b, places, word, U32) for word in (1, 0)]


@rule("threefry2x32")
def _threefry2x32(ctx: Context, *words: ir.Value) -> list[ir.Value]:
  return _threefry(ctx.b, words[:2], words[2:])


@rule("philox4x32")
def _philox4x32(ctx: Context, *words: ir.Value) -> Words:
  return _philox(ctx.b, words[:2], words[2:])


@rule("iota_2x32_shape", ignores="out_sharding")
def _iota_2x32_shape(ctx: Context, *, shape: ir.Shape) -> list[ir.Value]:
  return _positions(ctx.b, shape)


@rule("rng_bit_generator", ignores="dtype out_sharding")
def _rng_bit_generator(
  ctx: Context, state: ir.Value, *, shape: ir.Shape, algorithm: lax.RandomAlgorithm
) -> list[ir.Value]:
  """Philox as XLA runs it on a CPU: the state's first half is the key, and its second counts."""
  if algorithm == lax.RandomAlgorithm.RNG_THREE_FRY:
    raise avals.Unsupported("only the default algorithm and Philox are supported")
  b, dtype, size = ctx.b, avals.tile_type(ctx.out_avals[1]).dtype, math.prod(shape)
  halves = bit_fields.bitcast(b, state, U64, 0)
  key, start = b.at(halves, 0), b.at(halves, 1)
  word = U64 if dtype is U64 else U32
  count = -(-size * word.bits // 128)
  low = b.add(start, b.iota((count,), 0, U64))
  high = b.add(key, b.convert(b.apply("lt", low, start), U64))
  words = [bit_fields.unpack(b, x, i, U32) for x in (key, low, high) for i in range(2)]
  columns = [b.reshape(x, (count, 1)) for x in _philox(b, words[:2], words[2:])]
  stream = bit_fields.bitcast(b, b.reshape(b.concatenate(columns, 1), (4 * count,)), word, 0)
  after = b.concatenate([b.reshape(x, (1,)) for x in (key, b.add(start, count))], 0)
  bits = b.convert(b.reshape(b.slice_dim(stream, 0, 0, size), shape), dtype)
  return [bit_fields.bitcast(b, after, state.dtype, 0), bits]


# A key is lowered as its words, and its implementation is a set of JAX functions of those.

_TAKE_TYPED_KEYS = ("pallas_tpu", "_pallas_internal_stateful")  # And only one at a time.


@rule(
  "random_wrap",
  "random_unwrap",
  "random_clone",
  "to_edtype",
  "from_edtype",
  ignores="impl edtype dtype",
)
def _same_words(ctx: Context, words: ir.Value) -> ir.Value:
  return words


def _for_each_key(ctx: Context, function: Callable[..., Any], keys: ir.Value, *xs: ir.Value) -> Any:
  """Maps `function` over keys, and over operands of their shape. It gives words or integers."""
  b, aval = ctx.b, ctx.in_avals[0]
  shape = ctx.out_avals[0].shape if xs else aval.shape
  keys = b.broadcast(keys, (*shape, *keys.shape[aval.ndim :]))
  args = keys, *(b.broadcast(x, shape) for x in xs)
  types = [jax.core.ShapedArray(x.shape, x.dtype.numpy) for x in args]
  if aval.dtype._impl.name in _TAKE_TYPED_KEYS:
    if shape:
      raise avals.Unsupported("a Pallas key cannot be batched; draw with one key at a time")
    types[0] = aval
  for _ in shape:
    function = jax.vmap(function)
  results = ctx.call(function, *args, types=types)
  results = [b.bitcast(x, avals.tile_type(out).dtype) for x, out in zip(results, ctx.out_avals)]
  return results if ctx.eqn.primitive.multiple_results else results[0]


@rule("random_seed")
def _random_seed(ctx: Context, seeds: ir.Value, *, impl: Any) -> ir.Value:
  seed = impl.seed
  for _ in seeds.shape:
    seed = jax.vmap(seed)
  return ctx.b.bitcast(ctx.trace(seed, seeds), U32)


@rule("random_split", ignores="out_sharding")
def _random_split(ctx: Context, keys: ir.Value, *, shape: ir.Shape) -> ir.Value:
  return _for_each_key(ctx, lambda key: ctx.in_avals[0].dtype._impl.split(key, shape), keys)


@rule("random_fold_in")
def _random_fold_in(ctx: Context, keys: ir.Value, data: ir.Value) -> ir.Value:
  return _for_each_key(ctx, ctx.in_avals[0].dtype._impl.fold_in, keys, data)


@rule("random_bits", ignores="out_sharding")
def _random_bits(
  ctx: Context, keys: ir.Value, *, bit_width: int, shape: ir.Shape, num_streams: int = 1
) -> Any:
  draw = functools.partial(decompositions.random_bits, ctx.in_avals[0].dtype._impl)
  return _for_each_key(ctx, lambda key: draw(key, bit_width, shape, num_streams), keys)


@rule("raw_bits")
def _raw_bits(ctx: Context, keys: ir.Value, *, shape: ir.Shape) -> Words:
  draw = functools.partial(decompositions.raw_bits, ctx.in_avals[0].dtype._impl)
  return _for_each_key(ctx, lambda key: draw(key, shape), keys)


@traced("random_gamma", ignores="out_sharding")
def _random_gamma(key: Any, a: jax.Array, *, log_space: bool) -> jax.Array:
  return decompositions.random_gamma(key, a, log_space=log_space, use_vmap=True)


@traced("random_poisson", ignores="out_sharding")
def _random_poisson(key: Any, rate: jax.Array, *, dtype: Any) -> jax.Array:
  return decompositions.random_poisson(key, rate, dtype=dtype)


@rule("prng_split")
def _prng_split(ctx: Context, key: ir.Value) -> Words:
  return [ctx.b.at(key, 0, i) for i in range(key.shape[1])]


@rule("prng_join", ignores="impl")
def _prng_join(ctx: Context, *words: ir.Value) -> ir.Value:
  return ctx.b.concatenate([ctx.b.reshape(ctx.b.convert(x, U32), (1, 1)) for x in words], 1)


# The stateful generator is Threefry, counting draws in one word and elements in the other.


def _generator(ctx: Context) -> list[ir.Value]:
  """The refs of the key's two words, and of the number of draws since the last seed."""
  names = [f"word {i} of the random generator" for i in range(3)]
  return [peers.register(ctx, ir.Tile((), U32), name) for name in names]


_MAX_KEY_WORDS = 4


@rule("prng_seed")
def _prng_seed(ctx: Context, *seeds: ir.Value) -> Words:
  b, zero = ctx.b, ctx.b.const(0, U32)
  flat = [b.reshape(seed, (seed.size,)) if seed.rank else seed for seed in seeds]
  # Only a key's few words come as an array.
  arguments.require_scalars(b, seed=[seed for seed in seeds if seed.size > _MAX_KEY_WORDS])
  if ctx.semantics.for_time:
    return []
  words = [b.at(x, i) if x.rank else x for x in flat for i in range(x.size)]
  key = [zero, zero]
  for i, word in enumerate(words):
    key = _threefry(b, key, [b.convert(word, U32), b.const(i, U32)])
  for ref, value in zip(_generator(ctx), [*key, zero]):
    b.store(ref, value)
  return []


@rule("prng_random_bits", ignores="shape")
def _prng_random_bits(ctx: Context) -> ir.Value:
  if ctx.semantics.for_time:
    return ctx.b.load(ctx.b.alloc(ctx.out.shape, ctx.out.dtype, "random bits", ir.Space.STATE))
  b, state = ctx.b, _generator(ctx)
  *key, draws = map(b.load, state)
  b.store(state[2], b.add(draws, 1))
  bits = _xor(b, *_threefry(b, key, [draws, _positions(b, ctx.out.shape)[1]]))
  return b.bitcast(bits, ctx.out.dtype)


@traced("stochastic_round")
def _stochastic_round(x: jax.Array, bits: jax.Array, *, target_dtype: Any) -> jax.Array:
  """Rounds away from zero with a chance equal to the fraction that is cut off."""
  x = x.astype(jnp.float32)

  def to_multiple_of(step: float) -> jax.Array:
    steps = abs(x) / step
    whole, chance = lax.floor(steps), (bits & 0xFFFFFF).astype(x.dtype) * 2.0**-24
    return jnp.copysign((whole + (steps - whole >= 1 - chance)) * step, x)

  if jnp.issubdtype(target_dtype, jnp.integer):
    return to_multiple_of(1.0).astype(target_dtype)
  info, wide = jnp.finfo(target_dtype), jnp.finfo(x.dtype)
  cut = jnp.uint32((1 << wide.nmant - info.nmant) - 1)
  rounded = ((x.view(jnp.uint32) + (bits & cut)) & ~cut).view(x.dtype)
  if info.minexp > wide.minexp:
    subnormal = to_multiple_of(float(info.smallest_subnormal))
    rounded = jnp.where(abs(x) < float(info.tiny), subnormal, rounded)
  return jnp.where(jnp.isnan(x), x, rounded).astype(target_dtype)
