"""Kernels called from several Python threads at once."""

import concurrent.futures
import threading

import jax
import numpy as np
from absl.testing import absltest
from jax.experimental import pallas as pl

import smalti
from smalti.tests.kernels import assert_same, sample


def _scaled_product(factor):
  def kernel(rows_ref, x_ref, o_ref):
    o_ref[pl.ds(rows_ref[0], 64), :] = factor * x_ref[...] @ x_ref[...].T

  return jax.jit(
    pl.pallas_call(
      kernel,
      jax.ShapeDtypeStruct((512, 64), np.float32),
      grid=(8,),
      in_specs=[pl.BlockSpec((1,), lambda i: (0,)), pl.BlockSpec((64, 256), lambda i: (i, 0))],
      out_specs=pl.BlockSpec((64, 64), lambda i: (i, 0)),
    )
  )


class ConcurrencyTest(absltest.TestCase):
  def test_threads_compile_run_and_fail_apart(self):
    start = threading.Barrier(4)

    def work(thread):
      factor, x = 1 + thread % 2, sample((512, 256), seed=thread)
      product, blocks = _scaled_product(factor), x.reshape(8, 64, 256)
      want = factor * (blocks @ blocks.mT).reshape(512, 64)
      start.wait()
      for _ in range(20):
        if thread == 0:
          with self.assertRaisesRegex(Exception, "out of bounds"):
            product(np.int32([1]), x).block_until_ready()
        assert_same(product(np.int32([0]), x), want)

    with smalti.enabled(), concurrent.futures.ThreadPoolExecutor(4) as pool:
      list(pool.map(work, range(4)))


if __name__ == "__main__":
  absltest.main()
