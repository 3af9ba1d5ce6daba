"""A quick run of the partitioner's fuzzer, and proof that its poison shows a missing mask."""

from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized
from jax import P

from smalti.tests.spmd import fuzzer
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.device import elements


class FuzzerTest(parameterized.TestCase):
  @parameterized.parameters(range(40))
  def test_agrees_with_one_device(self, seed):
    fuzzer.check(seed)

  @parameterized.parameters(np.float32, np.int32)
  def test_poison_shows_a_missing_mask(self, dtype):
    # The argument's own padding is zero, so without the poison this sum would be right.
    with mock.patch.object(elements, "mask", lambda x, *_: x), self.assertRaises(AssertionError):
      devices.check(lambda x: x.sum(), (4,), [devices.ramp(7, dtype=dtype)], P("x"))


if __name__ == "__main__":
  absltest.main()
