"""Random kernels that pass tiles through slots of scratch, with many writes that nothing reads."""

import contextlib
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.mosaic.cpu.passes import lower_grid, skip_unread
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, ramp

_SLOTS, _TILE, _ROWS, _STEPS, _NUMBERS = 4, (8, 128), 2, 3, 8
_POISON = np.iinfo(np.int32).max


class _InNumPy:
  def when(self, condition, body):
    if condition:
      body()

  def loop(self, count, body):
    for i in range(count):
      body(i)

  def copy(self, source, at, target, to):
    target[to] = source[at]

  def store_rows(self, ref, slot, x):
    ref[slot, :3] = x[:3]


class _InPallas:
  def when(self, condition, body):
    pl.when(condition)(body)

  def loop(self, count, body):
    pl.loop(0, count)(body)

  def copy(self, source, at, target, to):
    pltpu.sync_copy(source.at[at], target.at[to])

  def store_rows(self, ref, slot, x):
    pltpu.store(ref.at[slot], x, mask=jax.lax.broadcasted_iota("int32", _TILE, 0) < 3)


def _statements(on, seed, counters, data, x, o, buffers, depth=0):
  """Runs the same statements for a seed, however often and wherever it is called."""
  rng = random.Random(seed)

  def number(limit):
    if rng.random() < 0.1:
      return data[rng.randrange(_NUMBERS)] % limit
    return (sum(rng.randrange(-1, 2) * i for i in counters) + rng.randrange(limit)) % limit

  for _ in range(rng.randint(1, 3) if depth else 7):
    (source, target), at, to = rng.choices(buffers, k=2), number(_SLOTS), number(_SLOTS)
    fresh, inner_seed = x[at] + rng.randrange(1000) + 7 * sum(counters), rng.random()

    def inner(*more, seed=inner_seed):
      _statements(on, seed, [*counters, *more], data, x, o, buffers, depth + 1)

    match rng.randrange(12 if depth < 2 else 9):
      case 0 | 1:
        target[to] = fresh
      case 2 | 3:
        target[to] = source[at] * 3 + fresh
      case 4:
        on.copy(x, at, target, to)
      case 5:
        on.copy(buffers[0], at, buffers[1], to)
      case 6 if rng.random() < 0.5:
        target[to, :, :64] = fresh[:, :64]
      case 6:
        on.store_rows(target, to, fresh)
      case 7 | 8:
        o[...] = o[...] * 5 + source[at]
      case 9 | 10:
        on.when(number(2) == 0, inner)
      case 11:
        on.loop(number(3) if rng.random() < 0.3 else rng.randint(2, 3), inner)


class UnreadWritesTest(harness.TpuTestCase):
  @parameterized.parameters(range(24))
  @harness.virtual_only  # Some read poison.
  def test_matches_numpy(self, seed):
    x = np.asarray(ramp(_SLOTS, *_TILE)).astype(np.int32)
    data = np.random.default_rng(seed).integers(12, size=_NUMBERS, dtype=np.int32)
    rows_are_apart = seed % 2

    def step(on, i, j, data, x, o, buffers):
      def start():
        o[...] = 0 * x[0]
        for buffer in buffers if rows_are_apart else ():
          buffer[...] = x[...]

      on.when(j == 0, start)
      _statements(on, seed, [i, j], data, x, o, buffers)

    def kernel(data_ref, x_ref, o_ref, *buffers):
      step(_InPallas(), pl.program_id(0), pl.program_id(1), data_ref, x_ref, o_ref, buffers)

    want = np.zeros((_ROWS, *_TILE), np.int32)
    buffers = [np.full(x.shape, _POISON, np.int32) for _ in range(2)]
    for i, j in np.ndindex(_ROWS, _STEPS):
      step(_InNumPy(), i, j, data.tolist(), x, want[i], buffers)

    with contextlib.ExitStack() as patches:
      patches.enter_context(mock.patch.object(skip_unread, "_WORTHWHILE_WORK", 0))
      patches.enter_context(mock.patch.multiple(lower_grid, _WORK_PER_TASK=1, _WORK_PER_THREAD=1))
      got = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(want.shape, jnp.int32),
        grid=(_ROWS, _STEPS),
        in_specs=[pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.VMEM)],
        out_specs=pl.BlockSpec((None, *_TILE), lambda i, j: (i, 0, 0)),
        scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)] * 2,
      )(data, x)
    assert_equal(got, want)


if __name__ == "__main__":
  absltest.main()
