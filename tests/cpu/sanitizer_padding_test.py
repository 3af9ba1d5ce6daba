"""The sanitizer on functions that index, branch or iterate by the rows of an edge block."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl

from smalti.tests.cpu.reports import SanitizerTestCase, run

X = np.random.default_rng(0).uniform(1, 15, (11, 16)).astype(np.float32)
ROWS = pl.BlockSpec((8, 16), lambda i: (i, 0))


def table():
  return jnp.arange(256.0).reshape(16, 16)


def ids(x):
  return x[..., 0].astype(np.int32)


def halvings(value):
  return lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (value, 0.0))[1]


def newton(x):
  unconverged = lambda y: jnp.any(~(abs(y * y - x) < 1e-4))  # noqa: E731  A NaN never converges.
  return lax.while_loop(unconverged, lambda y: (y + x / y) / 2, x)


def by_row(f):
  return lambda x: lax.map(f, x)


ROW_BY_ROW = (
  ("lookup_of_rows", lambda x: table()[ids(x)]),
  ("lookup_that_fills", lambda x: table().at[ids(x)].get(mode="fill")),
  ("lookup_of_elements", lambda x: table()[0][x.astype(np.int32)]),
  ("scatter", lambda x: x.at[jnp.arange(len(x)), ids(x)].set(0)),
  ("batched_scatter", jax.vmap(lambda row: jnp.zeros(16).at[row.astype(np.int32)].add(1))),
  ("update_slice", by_row(lambda row: lax.dynamic_update_slice(row, jnp.ones(2), [ids(row)]))),
  ("sort", jnp.sort),
  ("igamma", lambda x: lax.igamma(x, x[:, ::-1])),
  ("betainc", lambda x: lax.betainc(x, x[:, ::-1], x / 16)),
  ("batched_while", jax.vmap(jax.vmap(halvings))),
  ("while_any", newton),
  ("while_by_row", by_row(lambda row: row * halvings(row[0]))),
  ("branch_by_row", by_row(lambda row: lax.cond(row[0] > 8, jnp.sqrt, jnp.square, row))),
)


def on_blocks(f, rows):
  def kernel(x_ref, o_ref):
    o_ref[...] = f(x_ref[...])

  out = jax.ShapeDtypeStruct((rows, 16), X.dtype)
  return pl.pallas_call(kernel, out, grid=(2,), in_specs=[ROWS], out_specs=ROWS)


class PaddingTest(SanitizerTestCase):
  chip = None

  @parameterized.named_parameters(*ROW_BY_ROW)
  def test_rows_that_are_dropped(self, f):
    np.testing.assert_allclose(run(on_blocks(f, 11), X), jax.jit(f)(X), rtol=1e-4, atol=1e-6)

  @parameterized.named_parameters(*ROW_BY_ROW[::2])
  def test_rows_that_are_kept(self, f):
    with self.reports("uninitialized padding", "element [11, 0]"):
      run(on_blocks(f, 16), X)

  @parameterized.parameters(True, False)
  def test_scatter_across_rows(self, masked):
    def sums(x):
      real = jnp.arange(8)[:, None] < len(X) - 8 * pl.program_id(0)
      return jnp.zeros_like(x).at[ids(x) % 2].add(jnp.where(real, x, 0 if masked else 1))

    if masked:
      got = run(on_blocks(sums, 11), X)
      np.testing.assert_allclose(got[8:], jnp.zeros((3, 16)).at[ids(X[8:]) % 2].add(X[8:]))
    else:
      with self.reports("uninitialized padding", "element [8, 0]"):
        run(on_blocks(sums, 11), X)

  def test_count_of_iterations_that_padding_decides(self):
    def count(x):
      halve = lambda c: (c[0] / 2, c[1] + 1)  # noqa: E731
      return lax.while_loop(lambda c: jnp.any(c[0] > 1), halve, (x, jnp.zeros_like(x)))[1]

    with self.reports("uninitialized padding", "element [8, 0]"):
      run(on_blocks(count, 11), X)


if __name__ == "__main__":
  absltest.main()
