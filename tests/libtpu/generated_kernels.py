"""Seeded TPU kernels of the kinds that people write, with sizes and types that may not compile."""

import random

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

S = jax.ShapeDtypeStruct
_SMEM, _VMEM, _ANY = (pl.BlockSpec(memory_space=s) for s in (pltpu.SMEM, pltpu.VMEM, pl.ANY))
_COMMON = (jnp.float32, jnp.float32, jnp.bfloat16, jnp.bfloat16, jnp.int32, jnp.int8)
_RARE = (jnp.float16, jnp.int16, jnp.uint8, jnp.uint32, jnp.float8_e4m3fn, jnp.float8_e5m2)


def _dtype(r):
  return r.choice(_RARE if r.random() < 0.3 else _COMMON)


def _index(r):
  """A function from a run-time scalar to the start of a slice."""
  n = r.choice([1, 2, 4, 8, 8, 16, 32, 64, 128, 128])
  shift = r.choice([0, 0, 0, 1, 8, 128])
  return r.choice(
    [
      lambda i: i * n + shift,
      lambda i: i * n,
      lambda i: pl.multiple_of(i, n),
      lambda i: jnp.minimum(i * n, 128),
      lambda i: n + shift,
    ]
  )


def blocks(r):
  dtype, rank = r.choice(_COMMON), r.choice([1, 2, 2, 2, 3])
  sizes = [[None, 1, 2], [1, 4, 8, 8, 12, 16, 64], [64, 100, 128, 128, 256, 1024]]
  block = tuple(map(r.choice, sizes[-rank:]))
  shape = tuple((n or 1) * r.choice([1, 2, 4]) + r.choice([0, 0, 0, 8]) for n in block)
  spec = pl.BlockSpec(block, lambda *ids: ids)

  def kernel(x_ref, o_ref):
    o_ref[...] = x_ref[...]

  grid = tuple(pl.cdiv(n, b or 1) for n, b in zip(shape, block))
  x = S(shape, dtype)
  return pl.pallas_call(kernel, x, grid=grid, in_specs=[spec], out_specs=spec), [x]


def memory(r):
  dtype, count = r.choice(_COMMON), r.randint(1, 3)
  block = r.choice([256, 512, 1024, 1536, 2048]), r.choice([384, 512, 1024, 2048])
  x = S((block[0] * r.choice([1, 4, 16]), block[1]), dtype)
  mode = r.choice([None, None, pl.Buffered(1)])
  spec = pl.BlockSpec(
    block, r.choice([lambda i: (i, 0)] * 3 + [lambda i: (0, 0)]), pipeline_mode=mode
  )
  scratch = r.choice([8, 256, 2048]), r.choice([1, 5, 8]), r.choice([32, 128, 200])

  def kernel(*refs):
    *inputs, o_ref, s_ref = refs
    s_ref[pl.program_id(0)] += 1.0
    for ref in inputs:
      o_ref[:32, :128] = ref[:32, :128]

  call = pl.pallas_call(
    kernel,
    x,
    grid=(x.shape[0] // block[0],),
    in_specs=[spec] * count,
    out_specs=pl.BlockSpec(block, lambda i: (i, 0)),
    scratch_shapes=[pltpu.VMEM(scratch, jnp.float32)],
    compiler_params=pltpu.CompilerParams(
      vmem_limit_bytes=r.choice([None, None, None, 8 << 20, 48 << 20, 100 << 20])
    ),
  )
  return call, [x] * count


def matmul(r):
  dtype = _dtype(r)
  m, k, n = r.choice([8, 64, 100, 128, 256]), r.choice([64, 128, 256]), r.choice([128, 256])
  wide = jnp.int32 if jnp.issubdtype(dtype, jnp.integer) else jnp.float32
  acc = r.choice([wide, wide, wide, dtype])

  def kernel(x_ref, y_ref, o_ref):
    @pl.when(pl.program_id(1) == 0)
    def _():
      o_ref[...] = jnp.zeros_like(o_ref)

    o_ref[...] += jnp.dot(x_ref[...], y_ref[...], preferred_element_type=acc)

  call = pl.pallas_call(
    kernel,
    S((2 * m, n), acc),
    grid=(2, 2),
    in_specs=[pl.BlockSpec((m, k), lambda i, j: (i, j)), pl.BlockSpec((k, n), lambda i, j: (j, 0))],
    out_specs=pl.BlockSpec((m, n), lambda i, j: (i, 0)),
    compiler_params=pltpu.CompilerParams(vmem_limit_bytes=r.choice([None, None, 1 << 20])),
  )
  return call, [S((2 * m, 2 * k), dtype), S((2 * k, n), dtype)]


def _window(r):
  """An array, a function from a run-time scalar to a slice of it, and that slice's type."""
  dtype, start = r.choice(_COMMON), _index(r)
  shape = r.choice([264, 512]), r.choice([128, 128, 256, 512])
  if shape[1] == 512 and r.random() < 0.7:
    n = r.choice([64, 128, 128, 256])
    return S((32, 512), dtype), lambda i: (slice(None), pl.ds(start(i), n)), S((32, n), dtype)
  n = r.choice([1, 2, 4, 8, 8, 12, 16, 32])
  return S(shape, dtype), lambda i: pl.ds(start(i), n), S((n, shape[1]), dtype)


def dynamic_slice(r):
  (whole, at, part), stores, loops = _window(r), r.random() < 0.4, r.random() < 0.4

  def kernel(i_ref, x_ref, o_ref):
    def move(i, _=None):
      if stores:
        o_ref[at(i)] = x_ref[...]
      else:
        o_ref[...] = x_ref[at(i)]

    lax.fori_loop(0, 2, move, None) if loops else move(i_ref[0])

  x, out = (part, whole) if stores else (whole, part)
  return pl.pallas_call(kernel, out, in_specs=[_SMEM, _VMEM]), [S((1,), jnp.int32), x]


def copy(r):
  (whole, at, part), writes = _window(r), r.random() < 0.4

  def kernel(i_ref, x_ref, o_ref, semaphore):
    ends = (x_ref, o_ref.at[at(i_ref[0])]) if writes else (x_ref.at[at(i_ref[0])], o_ref)
    pltpu.async_copy(*ends, semaphore).wait()

  call = pl.pallas_call(
    kernel,
    whole if writes else part,
    in_specs=[_SMEM, _VMEM if writes else _ANY],
    out_specs=_ANY if writes else _VMEM,
    scratch_shapes=[pltpu.SemaphoreType.DMA],
  )
  return call, [S((1,), jnp.int32), part if writes else whole]


_STEPS = (
  lambda x, y: x + y,
  lambda x, y: x * y,
  lambda x, y: x - y[:1],
  jnp.maximum,
  lambda x, y: jnp.where(x < y, x, y),
  lambda x, y: lax.div(x, y),
  lambda x, y: jnp.abs(x),
  lambda x, y: jnp.exp(x).astype(x.dtype),
  lambda x, y: jnp.tanh(x.astype(jnp.float32)).astype(x.dtype),
  lambda x, y: x - x.max(axis=1, keepdims=True),
  lambda x, y: (x + x.sum(axis=0, keepdims=True)).astype(x.dtype),
  lambda x, y: jnp.cumsum(x, axis=1).astype(x.dtype),
  lambda x, y: pltpu.roll(x, 1, 1),
  lambda x, y: jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < 5, x, y),
)
_ENDINGS = (
  lambda x: x,
  lambda x: x,
  lambda x: x.astype(jnp.float32),
  lambda x: x.T,
  lambda x: x.reshape(-1),
  lambda x: x.reshape(x.shape[0] * 2, -1),
  lambda x: x.reshape(x.shape[0], 2, -1),
  lambda x: jnp.concatenate([x, x], axis=1),
  lambda x: x[1:, 3:],
)


def values(r):
  x = S((r.choice([8, 20, 32]), r.choice([64, 128, 128, 200, 256])), _dtype(r))
  steps, ending = r.sample(_STEPS, r.randint(1, 2)), r.choice(_ENDINGS)

  def compute(x, y):
    for step in steps:
      x = step(x, y)
    return ending(x)

  def kernel(x_ref, y_ref, o_ref):
    o_ref[...] = compute(x_ref[...], y_ref[...])

  return lambda x, y: pl.pallas_call(kernel, jax.eval_shape(compute, x, y))(x, y), [x, x]


def scalars(r):
  table = S(r.choice([(64,), (100_000,), (300_000,), (512, 16), (4096, 4), (64, 2048)]), jnp.int32)
  stride, x = r.choice([1, 1, 2]), S((64, r.choice([128, 128, 256])), r.choice(_COMMON))

  def kernel(_, x_ref, o_ref):
    o_ref[...] = x_ref[pl.ds(0, 16, stride)]

  spec = pltpu.PrefetchScalarGridSpec(
    num_scalar_prefetch=1,
    grid=(2,),
    in_specs=[pl.BlockSpec((32, x.shape[1]), lambda i, t: (t[(i,) * table.ndim], 0))],
    out_specs=pl.BlockSpec((16, x.shape[1]), lambda i, t: (i, 0)),
  )
  return pl.pallas_call(kernel, S((32, x.shape[1]), x.dtype), grid_spec=spec), [table, x]


def pipeline(r):
  block = r.choice([4, 8, 12, 32, 512, 2048]), r.choice([64, 128, 512, 1024])
  x = S((block[0] * 16, block[1] * 2), r.choice(_COMMON))
  spec = pl.BlockSpec(block, lambda i, j: (i, j))

  def body(x_ref, o_ref):
    o_ref[:4, :64] = x_ref[:4, :64]

  def kernel(x_ref, o_ref):
    pltpu.emit_pipeline(body, grid=(16, 2), in_specs=[spec], out_specs=[spec])(x_ref, o_ref)

  return pl.pallas_call(kernel, x, in_specs=[_ANY], out_specs=_ANY), [x]


FAMILIES = (blocks, memory, matmul, dynamic_slice, copy, values, scalars, pipeline, values, memory)


def generate(seed, index):
  """The family's name, a function that calls one kernel, and the types of its arguments."""
  family = FAMILIES[index % len(FAMILIES)]
  return family.__name__, *family(random.Random(f"{seed}/{index}"))
