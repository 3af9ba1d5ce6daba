"""Kernels that Python unrolls are rolled up again, and long ones are cut into functions.

Random kernels are plain enough to run on NumPy arrays in place of refs, which gives the answer.
"""

import os
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.mosaic.cpu.llvm import outlining
from smalti.mosaic.cpu.passes import roll_loops
from smalti.tests.kernels import assert_equal, like, sample

_COUNT = flags.DEFINE_integer("count", 12, "random kernels")
_ROWS = 16


class _Writer(random.Random):
  """`s` holds scalars, `x` rows, and `o` and `t` are written. `n` and `v` are carried along."""

  def row(self, counters):
    i = self.choice(counters)
    return self.choice(
      [i, f"{_ROWS - 1} - {i}", f"{i} % 2", f"{i} * {i} % {_ROWS}", f"s[{i}]", "n", "3"]
      + [f"({' + '.join(counters)}) % {_ROWS}", f"(n + {i}) % {_ROWS}"]
    )

  def statement(self, counters):
    i, row = self.choice(counters), lambda: self.row(counters)
    term = self.choice([f"x[{row()}]", f"t[{row()}]", f"o[{row()}]", "v", "kept[-1]", "first"])
    return self.choice([
      f"o[{row()}] = {term} + {i}",
      f"t[{row()}] += {term} * ({i} % 3 - 1)",
      f"v = ({term} + v * 3 + {i}) % 7",
      f"v, first = first, {term}",
      f"n = (n * 5 + s[{i}] + {i}) % {_ROWS}",
      f"kept.append({term} % 5)",
      f"o[{row()}] += kept[{i} % len(kept)]",
      f"v = v + {term}.sum() % 3",
      f"when(s[{i}] > n, lambda: t.__setitem__({row()}, {term} - {i}))",
      f"v = loop({i} % 3, lambda j, c: (c + x[j] + {i}) % 11, v)",
    ])  # fmt: skip

  def loop(self, counters):
    counters = [*counters, f"i{len(counters)}"]
    lines = []
    for _ in range(self.randint(1, 3)):
      nests = len(counters) < 3 and self.random() < 0.25
      lines += self.loop(counters) if nests else [self.statement(counters)]
    count = self.randint(2, (7, 4, 3)[len(counters) - 1])
    return [f"for {counters[-1]} in range({count}):", *(f"  {line}" for line in lines)]

  def source(self):
    start = ["o[...] = t[...] = x[...]", "n, v, first, kept = s[0], x[0] * 1, x[1] * 1, [x[2] * 1]"]
    end = ["o[n] += v + first + sum(kept)", "o[...] += t[...]"]
    lines = [*start, *self.loop([]), *self.loop([]), *end]
    return "\n  ".join(["def kernel(s, x, o, t):", *lines])


class _NumPyRef:
  def __init__(self, array):
    self.array = array

  def __getitem__(self, index):
    return self.array[index].copy()

  def __setitem__(self, index, value):
    self.array[index] = value


def _loop_in_numpy(count, body, carry):
  for j in range(count):
    carry = body(j, carry)
  return carry


def _define(source, **names):
  exec(source, names)
  return names["kernel"]


class UnrolledTest(parameterized.TestCase):
  def setUp(self):
    self.enter_context(mock.patch.dict(os.environ, SMALTI_CACHE_DIR="off"))
    thresholds = {"_SMALLEST_KERNEL": 0, "_LEAST_SAVING": 1, "_FEWEST_FUSIBLE_REPEATS": 2}
    self.enter_context(mock.patch.multiple(roll_loops, **thresholds))
    self.enter_context(mock.patch.object(outlining, "_LONGEST", 12))

  def test_random_kernels(self):
    for seed in range(_COUNT.value):
      source, x = _Writer(seed).source(), sample((_ROWS, 8), np.int32, seed)
      scalars = np.random.default_rng(seed).integers(0, _ROWS, _ROWS, np.int32)
      want, scratch = np.zeros((2, *x.shape), np.int32)
      in_numpy = _define(source, when=lambda c, f: c and f(), loop=_loop_in_numpy)
      in_numpy(*map(_NumPyRef, (scalars, x, want, scratch)))
      loop = lambda count, body, carry: jax.lax.fori_loop(0, count, body, carry)
      kernel = _define(source, when=lambda c, f: pl.when(c)(f), loop=loop)
      call = pl.pallas_call(kernel, like(x), scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])
      with smalti.enabled("tpu-v5e", sanitize=seed % 4 == 0):
        np.testing.assert_array_equal(call(scalars, x), want, f"seed {seed}:\n{source}")

  def test_floats_that_follow_no_line(self):
    x, factors = sample((6, 128)), [0.5, -0.0, np.inf, 3.0, 0.0, -2.0]

    def kernel(x_ref, o_ref):
      for i, factor in enumerate(factors):
        o_ref[i] = (x_ref[i] + 5) * factor

    with smalti.enabled():
      got = np.asarray(pl.pallas_call(kernel, like(x))(x))
    assert_equal(got.view(np.int32), ((x + 5) * np.float32(factors)[:, None]).view(np.int32))

  def test_an_error_names_the_repeat_that_fails(self):
    def kernel(at_ref, o_ref):
      for i in range(8):
        o_ref[pl.ds(at_ref[0] + 2 * i, 2)] = jnp.ones(2)

    call = pl.pallas_call(kernel, like(np.zeros(16, np.float32)))
    with smalti.enabled(), self.assertRaisesRegex(Exception, r"out of bounds write.*\[15:17\]"):
      call(np.int32([3])).block_until_ready()

  def test_the_sanitizer_finds_the_one_copy_that_is_not_waited_for(self):
    def kernel(x_ref, o_ref, buffer, done):
      copies = [pltpu.async_copy(x_ref.at[i], buffer.at[i], done.at[i]) for i in range(8)]
      for i in range(8):
        copies[min(i + (i > 4), 7) if i < 7 else 5].wait()
        o_ref[i] = buffer[i]

    x = sample((8, 128))
    scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA((8,))]
    with smalti.enabled("tpu-v5e", sanitize=True), self.assertRaisesRegex(Exception, r"race.*\[5"):
      pl.pallas_call(kernel, like(x), scratch_shapes=scratch)(x).block_until_ready()


if __name__ == "__main__":
  absltest.main()
