"""Tests that reports name the kernel's own lines under each of JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import checkify
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases

X = np.ones((8, 128), np.float32)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)


def identity(x):
  return x


def with_backward(f):
  wrapped = jax.custom_vjp(identity)
  wrapped.defvjp(lambda x: (x, None), lambda _, g: (f(g),))
  return wrapped


def with_tangent(f):
  wrapped = jax.custom_jvp(identity)
  wrapped.defjvp(lambda xs, ts: (xs[0], f(ts[0])))
  return wrapped


def with_batching(f):
  wrapped = jax.custom_batching.custom_vmap(identity)
  wrapped.def_vmap(lambda _, batched, xs: (f(xs[0])[None], True))
  return wrapped


def gradient(f):
  return jax.grad(lambda x: f(x).sum())


def in_scan(f):
  return lambda x: lax.scan(lambda carry, _: (f(carry), None), x, length=2)[0]


def tangent(f):
  return lambda x: jax.jvp(f, (x,), (x,))[1]


TRANSFORMATIONS = (
  ("backward", lambda f: gradient(with_backward(f))),
  ("backward_in_jit", lambda f: gradient(jax.jit(with_backward(f)))),
  ("backward_in_scan", lambda f: gradient(in_scan(with_backward(f)))),
  ("backward_in_checkpoint", lambda f: gradient(jax.checkpoint(with_backward(f)))),
  ("backward_in_vmap", lambda f: lambda x: gradient(jax.vmap(with_backward(f)))(x[None])),
  ("custom_jvp_in_jit", lambda f: tangent(jax.jit(with_tangent(f)))),
  ("custom_vmap_in_jit", lambda f: lambda x: jax.vmap(jax.jit(with_batching(f)))(x[None])),
  ("vmap", lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x]))),
  ("checkify", lambda f: lambda x: checkify.checkify(f)(x)[1]),
)


def pallas_call(kernel):
  return lambda x: pl.pallas_call(kernel, LIKE_X, scratch_shapes=[pltpu.VMEM.like(X)])(x)


class SourceLinesTest(parameterized.TestCase):
  @parameterized.named_parameters(*TRANSFORMATIONS)
  def test_sanitizer(self, transform):
    def kernel(x_ref, o_ref, scratch):
      garbage = scratch[...]
      o_ref[...] = jnp.where(x_ref[...] > 0, garbage * x_ref[...], 0)

    first = kernel.__code__.co_firstlineno
    lines = rf"(?s)`kernel` at {__file__}:{first + 1}\b.*{__file__}:{first + 2}\b"
    with smalti.enabled("tpu-v5e", sanitize=True), self.assertRaisesRegex(Exception, lines):
      jax.block_until_ready(jax.jit(transform(pallas_call(kernel)))(X))

  def test_kernel_that_jax_differentiates(self):
    def kernel(x_ref, o_ref):
      o_ref[...] += x_ref[...]

    line = rf"{__file__}:{kernel.__code__.co_firstlineno + 1}\b"
    with smalti.enabled("tpu-v5e", sanitize=True), self.assertRaisesRegex(Exception, line):
      jax.block_until_ready(tangent(pl.pallas_call(kernel, LIKE_X))(X))

  def test_kernel_on_a_mesh(self):
    def kernel(x_ref, o_ref, scratch):
      pltpu.sync_copy(scratch, o_ref)

    mesh = releases.tensor_core_mesh("core", num_cores=1)
    f = pl.kernel(kernel, out_type=LIKE_X, mesh=mesh, scratch_types=[pltpu.VMEM.like(X)])
    line = rf"{__file__}:{kernel.__code__.co_firstlineno + 1}\b"
    with smalti.enabled("tpu-v5e", sanitize=True), self.assertRaisesRegex(Exception, line):
      jax.block_until_ready(gradient(with_backward(f))(X))

  def test_check(self):
    def kernel(x_ref, o_ref, scratch):
      o_ref[...] = jnp.sort(x_ref[...])

    report = smalti.check(gradient(with_backward(pallas_call(kernel))), X, chip="tpu-v5e")
    self.assertEqual({d.line for d in report.diagnostics}, {kernel.__code__.co_firstlineno + 1})

  def test_check_gives_the_line_of_the_call(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]

    def backward(x):
      return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    huge = jax.ShapeDtypeStruct((8192, 8192), X.dtype)
    (found,) = smalti.check(gradient(with_backward(backward)), huge, chip="tpu-v5e").diagnostics
    self.assertEqual((found.code, found.line), ("vmem-limit", backward.__code__.co_firstlineno + 1))

  def test_explain(self):
    def kernel(x_ref, o_ref, scratch):
      x = x_ref[...]
      o_ref[...] = jnp.where(x > 0, x, 0)

    report = smalti.check(gradient(with_backward(pallas_call(kernel))), X, chip="tpu-v5e")
    first, lines = kernel.__code__.co_firstlineno, report.kernels[0].explain().lines
    self.assertEqual([line.place.line for line in lines], [first + 1, first + 2])


if __name__ == "__main__":
  absltest.main()
