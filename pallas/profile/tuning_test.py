import contextlib
import io
import os
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import smalti
from smalti.pallas.profile.profile_test_util import abstract, matmul, rowwise

_X = abstract(4096, 4096, dtype=jnp.bfloat16)
_SMALL, _GOOD, _HUGE, _RAGGED = ({"block": (n, n, n)} for n in (128, 512, 4096, 100))


class _Terminal(io.StringIO):
  def isatty(self):
    return True


class TuneTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(mock.patch.dict(os.environ, SMALTI_LIBTPU="0"))

  def test_it_ranks_what_the_chip_takes_and_says_why_it_drops_the_rest(self):
    broken = {"block": (512, 512)}
    with contextlib.redirect_stderr(io.StringIO()) as shown:
      ranking = smalti.tune(matmul, iter([_SMALL, _HUGE, _GOOD, _RAGGED, broken]), _X, _X)
    expected = [(c, smalti.profile(matmul, _X, _X, **c).seconds) for c in (_GOOD, _SMALL)]
    self.assertEqual(ranking, expected)
    self.assertEqual([candidate for candidate, _ in ranking.refused], [_HUGE, _RAGGED, broken])
    for (_, reason), code in zip(ranking.refused, ("vmem-limit", "block-shape", "trace")):
      self.assertIn(code, reason)
    self.assertEmpty(shown.getvalue())

  def test_it_says_which_the_chip_may_refuse(self):
    def attend(x, *, rows):
      return rowwise(lambda x: jax.nn.softmax(x @ x.T) @ x, x, rows)

    ranking = smalti.tune(attend, [{"rows": 256}, {"rows": 4096}], abstract(8192, 128))
    ((candidate, reason),) = [*ranking.doubtful, *ranking.refused]
    self.assertEqual(candidate, {"rows": 4096})
    self.assertStartsWith(reason, "spills")

  def test_all_refused(self):
    with self.assertRaisesRegex(ValueError, r"refuse every candidate:\n.*4096.*vmem-limit"):
      smalti.tune(matmul, [_HUGE], _X, _X)

  def test_a_terminal_shows_progress(self):
    with contextlib.redirect_stderr(_Terminal()) as shown:
      smalti.tune(matmul, [_GOOD, _SMALL], _X, _X, chip="tpu-v6e")
    self.assertRegex(shown.getvalue(), r"tpu-v6e \[#{15}-{15}\] 1/2\r\x1b\[K$")

  @parameterized.parameters(
    ([], ValueError, "no candidate"),
    (_GOOD, TypeError, "list of dictionaries"),
    ([128, 256], TypeError, "list of dictionaries"),
    (_X, TypeError, "list of dictionaries"),
    ([{"blocks": 128}], TypeError, "unexpected keyword argument 'blocks'"),
  )
  def test_bad_candidates(self, candidates, error, message):
    with self.assertRaisesRegex(error, message):
      smalti.tune(matmul, candidates, _X, _X)


if __name__ == "__main__":
  absltest.main()
