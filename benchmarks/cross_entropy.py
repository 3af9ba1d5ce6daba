"""The gradient of tokamax's fused cross-entropy on a virtual TPU, against the same in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import tokamax

import smalti
from smalti.cli.bench import measure, results, workload

ROUNDS = 5
TOKENS, WIDTH, VOCABULARY = 2048, 512, 8192


def plain(x: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
  return -jnp.take_along_axis(jax.nn.log_softmax(x @ weights), labels[:, None], 1).mean()


def main() -> None:
  smalti.enable("tpu-v6e")
  x, weights = workload.gaussian((TOKENS, WIDTH), (WIDTH, VOCABULARY))
  labels = jnp.asarray(np.random.default_rng(0).integers(0, VOCABULARY, TOKENS, np.int32))
  fused = functools.partial(
    tokamax.linear_softmax_cross_entropy_loss, reduction="mean", implementation="mosaic_tpu"
  )
  ours, theirs = (
    measure.jitted(jax.grad(loss, (0, 2)), x, labels, weights / 16) for loss in (fused, plain)
  )
  if not workload.error(ours(), theirs()) <= 1e-2:
    raise SystemExit("The gradient is wrong.")
  seconds, xla = measure.best_times({results.SMALTI: ours, results.XLA: theirs}, ROUNDS).values()
  print(results.markdown(["ms", "XLA"], [[f"{seconds * 1e3:.0f}", results.times(xla / seconds)]]))


if __name__ == "__main__":
  main()
