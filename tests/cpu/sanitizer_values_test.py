"""The sanitizer on one core: bad values, unwritten outputs, and false claims about a grid."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.cpu.reports import SanitizerTestCase, line, run
from smalti.tests.kernels import assert_equal, like, ramp, sample

jax.config.update("jax_num_cpu_devices", 3)

X = ramp(32, 128)
ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))
FIRST_ROWS = pl.BlockSpec((8, 128), lambda *_: (0, 0))
ANY, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
TILE, WHOLE = pltpu.VMEM((8, 128), X.dtype), pltpu.VMEM.like(X)


def call(kernel, out, *args, scratch=(), semantics=None, **options):
  if semantics:
    options["compiler_params"] = pltpu.CompilerParams(dimension_semantics=semantics)
  return run(pl.pallas_call(kernel, like(out), scratch_shapes=scratch, **options), *args)


def rows_below(n, shape=X.shape):
  return lax.broadcasted_iota(jnp.int32, shape, 0) < n


class UninitializedTest(SanitizerTestCase):
  def test_accumulator_and_the_next_call(self):
    def kernel(clear, x_ref, o_ref, acc):
      @pl.when((clear[0] == 1) & (pl.program_id(0) == 0))
      def _():
        acc[...] = jnp.zeros_like(acc)

      acc[...] += x_ref[...]  # read
      o_ref[...] = acc[...]  # write

    specs = {"grid": (4,), "in_specs": [SMEM, ROWS], "out_specs": FIRST_ROWS}
    f = jax.jit(pl.pallas_call(kernel, like(X[:8]), scratch_shapes=[TILE], **specs))
    places = (
      f"[0:8, 0:128], in kernel `kernel` at {line(kernel, 'read')}, grid position (0)",
      f"{line(kernel, 'write')}, grid position (3)",
    )
    with self.reports("uninitialized value of `acc`", "[0, 0] and 1023 more", "`o_ref`", *places):
      f(np.int32([0]), X).block_until_ready()
    assert_equal(f(np.int32([1]), X), X.reshape(4, 8, 128).sum(0))

  def test_output_that_accumulates(self):
    def kernel(x_ref, o_ref):
      o_ref[...] += x_ref[...]  # read

    for aliases in {}, {0: 0}:
      with self.reports("uninitialized value of", "`o_ref`", line(kernel, "read")):
        call(kernel, X, X, input_output_aliases=aliases)
    assert_equal(call(kernel, X, X, input_output_aliases={0: 0}, interpret=True), 2 * X)

  @parameterized.named_parameters(
    ("elementwise", lambda x: jnp.exp(x) * 0, [20, 5], 0),
    ("transpose", lambda x: x.T, [5, 20], 0),
    ("reshape", lambda x: x.reshape(64, 64), [40, 5], 0),
    ("slice", lambda x: x[4::2, 1:], [8, 4], 0),
    ("concatenate", lambda x: jnp.concatenate([x[:8], x[16:]]), [12, 5], 0),
    ("roll", lambda x: pltpu.roll(x, 3, 1), [20, 8], 0),
    ("reduce", lambda x: x.max(1, keepdims=True), [20, 0], 0),
    ("broadcast", lambda x: x[20:21] + jnp.zeros((8, 128)), [0, 5], 7),
    ("dot_lhs", lambda x: x @ jnp.ones((128, 16)), [20, 0], 15),
    ("dot_rhs", lambda x: jnp.ones((16, 32)) @ x, [0, 5], 15),
    ("condition", lambda x: jnp.where(x > 0, 1.0, 2.0), [20, 5], 0),
    ("narrower", lambda x: pltpu.bitcast(x, jnp.bfloat16), [40, 5], 1),
    ("loop", lambda x: lax.fori_loop(0, 3, lambda _, y: y + x, jnp.zeros_like(x)), [20, 5], 0),
    ("cond", lambda x: lax.cond(x[0, 1] > 0, lambda: x, lambda: x * 2), [20, 5], 0),
    (
      "while",
      lambda x: lax.while_loop(lambda c: c[0] < x[0, 2], lambda c: (c[0] + 1, -c[1]), (0, x))[1],
      [20, 5],
      0,
    ),
  )
  def test_one_bad_element_reaches_just_what_it_should(self, f, first, others):
    out = jax.eval_shape(f, X)

    def kernel(x_ref, o_ref, scratch):
      rows, columns = (lax.broadcasted_iota(jnp.int32, X.shape, d) for d in (0, 1))
      pltpu.store(scratch, x_ref[...], mask=(rows != 20) | (columns != 5))
      o_ref[...] = f(scratch[...])

    extent = f"and {others} more of" if others else "of"
    with self.reports("uninitialized value of `scratch`", f"element {first} {extent}"):
      call(kernel, out, X, scratch=[WHOLE])

  @parameterized.named_parameters(
    ("where", lambda x: jnp.where(rows_below(8), x, 0)),
    ("slice", lambda x: x[:8]),
    ("rows_of_a_dot", lambda x: (x @ jnp.ones((128, 8)))[:8]),
    ("and", lambda x: (rows_below(8) & (x > 5)).astype(np.int32)),
    ("or", lambda x: (~rows_below(8) | (x > 5)).astype(np.int32)),
    ("integer_product", lambda x: x.astype(np.int32) * rows_below(8)),
  )
  def test_garbage_that_is_discarded(self, f):
    def kernel(x_ref, o_ref, scratch):
      scratch[:8] = x_ref[:8]
      o_ref[...] = f(scratch[...])

    assert_equal(call(kernel, f(X), X, scratch=[WHOLE]), f(X))

  def test_garbage_that_is_overwritten(self):
    def kernel(x_ref, o_ref):
      mine = lax.broadcasted_iota(jnp.int32, X.shape, 0) // 8 == pl.program_id(0)
      o_ref[...] = jnp.where(mine, x_ref[...], o_ref[...])

    assert_equal(call(kernel, X, X, grid=(4,)), X)
    with self.reports("uninitialized", "element [24, 0] and 1023 more"):
      call(kernel, X, X, grid=(3,))

  def test_halves_of_a_word_written_in_turn(self):
    x = sample((2, 128), jnp.bfloat16)

    def kernel(x_ref, o_ref, words):
      for row in range(2):
        words.bitcast(jnp.bfloat16)[row] = x_ref[row]
      o_ref[...] = words.bitcast(jnp.bfloat16)[...]

    assert_equal(call(kernel, x, x, scratch=[pltpu.VMEM((1, 128), np.uint32)]), x)

  @parameterized.named_parameters(
    ("branch", lambda i, x, o: pl.when(i > 0)(lambda: o.__setitem__(0, x[0])), "a branch"),
    ("bound", lambda i, x, o: pl.loop(0, i)(lambda _: o.__setitem__(0, x[0])), "a loop's"),
    ("write", lambda i, x, o: o.__setitem__(i, x[0]), "an index of `o_ref`"),
    ("read", lambda i, x, o: o.__setitem__(0, x[i]), "an index of `x_ref`"),
    ("copy", lambda i, x, o: pltpu.sync_copy(x.at[i], o.at[0]), "an index of `x_ref`"),
  )
  def test_scalar_that_decides(self, use, words):
    def kernel(x_ref, o_ref, counter):
      o_ref[...] = x_ref[...]
      use(counter[0], x_ref, o_ref)  # read

    with self.reports("uninitialized value of `counter`", line(kernel, "read"), f"reaches {words}"):
      call(kernel, X, X, scratch=[pltpu.SMEM((1,), np.int32)])

  def test_copies_carry_it(self):
    def kernel(n, x_ref, o_ref, scratch):
      pltpu.sync_copy(x_ref.at[pl.ds(0, n[0])], scratch.at[pl.ds(0, n[0])])
      pltpu.sync_copy(scratch, o_ref)  # write

    f = jax.jit(
      pl.pallas_call(kernel, like(X), in_specs=[SMEM, ANY], out_specs=ANY, scratch_shapes=[WHOLE])
    )
    assert_equal(f(np.int32([32]), X), X)
    with self.reports("uninitialized value of `scratch`", "[19, 0]", line(kernel, "write")):
      f(np.int32([19]), X).block_until_ready()

  def test_scope_starts_afresh_in_each_step(self):
    def kernel(x_ref, o_ref):
      def scoped(scratch):
        pl.when(pl.program_id(0) < 2)(lambda: scratch.__setitem__(..., x_ref[...]))
        o_ref[...] = scratch[...]

      pl.run_scoped(scoped, TILE)

    with self.reports("uninitialized value of `scratch`", "[16, 0]", "grid position (2)"):
      call(kernel, X, X, grid=(4,), in_specs=[ROWS], out_specs=ROWS)

  @parameterized.parameters(True, False)
  def test_padding_of_edge_blocks(self, masked):
    a, b = sample((20, 200)), sample((200, 128), seed=1)

    def kernel(a_ref, b_ref, o_ref):
      k, lhs, rhs = pl.program_id(1), a_ref[...], b_ref[...]
      rhs = jnp.where(rows_below(200 - 128 * k, rhs.shape), rhs, 0)
      if masked:
        lhs = jnp.where(rows_below(200 - 128 * k, (128, 8)).T, lhs, 0)
      o_ref[...] = jnp.where(k == 0, 0, o_ref[...]) + lhs @ rhs

    specs = [
      pl.BlockSpec((8, 128), lambda i, k: (i, k)),
      pl.BlockSpec((128, 128), lambda i, k: (k, 0)),
    ]
    f = lambda: call(kernel, a @ b, a, b, grid=(3, 2), in_specs=specs, out_specs=ROWS)  # noqa: E731
    if masked:
      assert_equal(f(), a @ b)
    else:
      with self.reports("uninitialized padding of a block of `a_ref`", "grid position (0, 1)"):
        f()

  def test_more_reads_than_a_shadow_can_number(self):
    source = "def kernel(at, o_ref):\n  total = 0\n" + "  total += at[at[0]]\n" * 260
    namespace = {}
    exec(source + "  o_ref[0] = total + at[at[1]]", namespace)
    with self.reports("out of bounds", "`o_ref`"):
      call(namespace["kernel"], np.int32([0]), np.int32([0, 7]), in_specs=[SMEM], out_specs=SMEM)


class OutOfBoundsTest(SanitizerTestCase):
  @parameterized.parameters((28, "[28:36, 0:128]", "[4, 0]"), (-2, "[-2:6, 0:128]", "[0, 0]"))
  def test_window(self, start, window, element):
    def kernel(starts, x_ref, o_ref):
      o_ref[...] = x_ref[pl.ds(starts[pl.program_id(0)], 8)][None]  # read

    spec, starts = pl.BlockSpec((1, 8, 128), lambda i: (i, 0, 0)), np.int32([0, start, 24])
    where = line(kernel, "read") + ", grid position (1)"
    with self.reports(f"out of bounds read of `x_ref`: {window}", where, f"[1, {element[1:]}"):
      call(kernel, ramp(3, 8, 128), starts, X, grid=(3,), out_specs=spec)

  def test_block_bounds_its_reads_though_the_array_goes_on(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[pl.ds(pl.program_id(0), 8)]

    with self.reports("out of bounds read of `x_ref`: [1:9, 0:128] of shape (8, 128)"):
      call(kernel, X[:16], X, grid=(2,), in_specs=[ROWS], out_specs=ROWS)

  def test_gather(self):
    def kernel(at, x_ref, o_ref):
      o_ref[...] = x_ref[at[...]]

    assert_equal(call(kernel, X[:3], np.int32([3, 31, 0]), X), X[[3, 31, 0]])
    with self.reports("out of bounds read of `x_ref`: index 32 in dimension 0", "[1, 0]"):
      call(kernel, X[:3], np.int32([3, 32, 0]), X)

  @parameterized.parameters(True, False)
  def test_looking_ahead(self, guarded):
    order = np.int32([2, 0, 3, 1])

    def kernel(order, x_ref, o_ref):
      i = pl.program_id(0)
      ahead = order[order[i + 1]]
      ahead = jnp.where(i < 3, ahead, 0) if guarded else ahead
      o_ref[...] = x_ref[pl.ds(8 * ahead, 8)]

    f = lambda: call(kernel, X, order, X, grid=(4,), out_specs=ROWS)  # noqa: E731
    if guarded:
      assert_equal(f(), X.reshape(4, 8, 128)[[2, 1, 0, 0]].reshape(X.shape))
    else:
      with self.reports("out of bounds read of `order`: [4:5]", "reaches an index of `x_ref`"):
        f()

  def test_overhang_that_is_selected_away(self):
    def kernel(x_ref, o_ref):
      start = 8 * pl.program_id(0) + 3
      o_ref[...] = jnp.where(rows_below(32 - start, (8, 128)), x_ref[pl.ds(start, 8)], 0)

    assert_equal(call(kernel, X, X, grid=(4,), out_specs=ROWS), np.pad(X[3:], ((0, 3), (0, 0))))


class OutputTest(SanitizerTestCase):
  def test_block_that_no_step_visits(self):
    def kernel(x_ref, o_ref):  # here
      o_ref[...] = x_ref[...]

    with self.reports("never written: element [24, 0] and 1023 more", line(kernel, "here")):
      call(kernel, X, X, grid=(3,), in_specs=[ROWS], out_specs=ROWS)

  def test_part_of_a_block_among_many_threads(self):
    x = ramp(4096, 512)

    def kernel(x_ref, o_ref):
      o_ref[:, :500] = x_ref[:, :500]
      pl.when(pl.program_id(0) % 20 != 19)(lambda: o_ref.__setitem__(..., x_ref[...]))

    rows = pl.BlockSpec((64, 512), lambda i: (i, 0))
    with self.reports("never written", "[1216, 500] and 2303 more", "grid position (19)"):
      call(kernel, x, x, grid=(64,), in_specs=[rows], out_specs=rows)

  @parameterized.parameters(ANY, pl.BlockSpec())
  def test_output_that_is_never_touched(self, spec):
    def kernel(x_ref, o_ref, forgotten):
      o_ref[...] = x_ref[...]

    with self.reports("never written", "`forgotten`"):
      call(kernel, [X, X], X, out_specs=[pl.BlockSpec(), spec])

  def test_core_that_leaves_its_part_out(self):
    def kernel(x_ref, o_ref):
      pltpu.sync_copy(x_ref.at[:8], o_ref.at[pl.ds(8 * lax.axis_index("core"), 8)])

    mesh = releases.tensor_core_mesh("core", num_cores=2)
    with self.reports("never written: element [16, 0]", "`o_ref`"):
      run(pl.kernel(kernel, out_type=like(X), mesh=mesh), X)

  def test_padding_of_uneven_shards(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + 1

    f = pl.pallas_call(kernel, like(X), grid=(4,), in_specs=[ROWS], out_specs=ROWS)
    mesh = jax.sharding.Mesh(jax.devices()[:3], ("x",))
    assert_equal(np.asarray(smalti.partition(f, mesh=mesh, in_specs=jax.P("x"))(X)), X + 1)

  def test_revisited_block(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]

    inner = pl.BlockSpec((8, 128), lambda k, i: (i, 0))
    with self.reports("Revisited block at [0, 0]", "`o_ref`", "(1, 0)", "(0, 0)", "uninitialized"):
      call(kernel, X, X, grid=(2, 4), in_specs=[inner], out_specs=inner)
    assert_equal(call(kernel, X, X, grid=(4, 2), in_specs=[ROWS], out_specs=ROWS), X)


class ClaimsTest(SanitizerTestCase):
  def test_multiple_of(self):
    def kernel(x_ref, o_ref):
      start = pl.multiple_of(pl.program_id(0) * 4, 8)  # claim
      o_ref[...] = x_ref[pl.ds(start, 8)]

    assert_equal(call(kernel, X[:8], X, grid=(1,), out_specs=ROWS), X[:8])
    parts = "4, an index of `x_ref`, is not a multiple of 8", line(kernel, "claim"), "position (1)"
    with self.reports(*parts):
      call(kernel, X, X, grid=(4,), out_specs=ROWS)

  @parameterized.parameters("parallel", "arbitrary")
  def test_parallel_axis_carries_scratch(self, outer):
    def kernel(x_ref, o_ref, total):
      pl.when(pl.program_id(1) == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))
      total[...] += x_ref[...]  # carry
      o_ref[...] = total[...]

    each = pl.BlockSpec((8, 128), lambda i, j: (2 * i + j, 0))
    options = {"grid": (2, 2), "in_specs": [each], "out_specs": each, "scratch": [TILE]}
    want = X.reshape(2, 2, 8, 128).cumsum(1).reshape(X.shape)
    assert_equal(call(kernel, X, X, semantics=(outer, "arbitrary"), **options), want)
    # Two cores split the first parallel axis, so the second core finds nothing carried.
    fault = ("race: `total`", "axis 1") if outer == "parallel" else ("`total`", "first parallel")
    with self.reports(*fault, line(kernel, "carry"), "grid position (0, 1)"):
      call(kernel, X, X, semantics=(outer, "parallel"), **options)
    with smalti.enabled("tpu-v5e", sanitize=True), self.reports("race: `total`", "axis 1"):
      call(kernel, X, X, semantics=(outer, "parallel"), **options)

  def test_parallel_axis_shares_an_output_block(self):
    def kernel(x_ref, o_ref):
      old = jnp.where(pl.program_id(0) == 0, 0, o_ref[...])  # read
      o_ref[...] = old + x_ref[...]  # write

    lines = (
      f"{line(kernel, 'read')}, grid position (1)",
      f"{line(kernel, 'write')}, grid position (0)",
    )
    with self.reports("race", "`o_ref`", "parallel", *lines):
      call(
        kernel, X[:8], X, grid=(4,), in_specs=[ROWS], out_specs=FIRST_ROWS, semantics=["parallel"]
      )

  def test_true_claims_that_cannot_be_proved(self):
    def kernel(order, x_ref, o_ref, totals):
      j = order[pl.program_id(1)]
      totals[j] = jnp.where(pl.program_id(0) == 0, 0, totals[j]) + x_ref[pl.ds(8 * j, 8)]
      pltpu.sync_copy(totals.at[j], o_ref.at[pl.ds(8 * j, 8)])

    options = {"grid": (3, 4), "out_specs": ANY, "scratch": [pltpu.VMEM((4, 8, 128), X.dtype)]}
    got = call(kernel, X, np.int32([2, 0, 3, 1]), X, semantics=("arbitrary", "parallel"), **options)
    assert_equal(got, 3 * X)


class SettingTest(absltest.TestCase):
  def test_one_function_follows_the_setting(self):
    f = jax.jit(pl.pallas_call(lambda x, o: o.__setitem__(0, x[0]), like(X)))
    for sanitize in False, True, False:
      with smalti.enabled(sanitize=sanitize):
        if sanitize:
          self.assertRaisesRegex(Exception, "never written", lambda: f(X).block_until_ready())
        else:
          assert_equal(f(X)[0], X[0])


if __name__ == "__main__":
  absltest.main()
