"""A small GPT and its Adam step, with specs for data ("x") and tensor ("y") parallelism."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

TOKENS = P("x")

_LAYER_SPECS = {
  "norms": P(),
  "qkv": P(None, None, "y"),
  "out": P("y"),
  "up": P(None, "y"),
  "down": P("y"),
}


@dataclasses.dataclass(frozen=True)
class Model:
  """The defaults are uneven on a 3x2 mesh: in batch, heads, hidden units and vocabulary."""

  vocabulary: int = 50257
  width: int = 24
  heads: int = 3
  hidden: int = 45
  layers: int = 2
  batch: int = 4
  length: int = 6

  def state_specs(self) -> dict[str, Any]:
    params = {"words": P("y"), "places": P(), "layers": [_LAYER_SPECS] * self.layers}
    return {"params": params, "mean": params, "variance": params, "step": P()}

  def initial_state(self) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
      return rng.standard_normal(shape, np.float32) * np.float32(self.width**-0.5)

    width, head = self.width, (self.heads, self.width // self.heads)
    layers = [
      {
        "norms": 1 + normal(2, width),
        "qkv": normal(3, width, *head),
        "out": normal(*head, width),
        "up": normal(width, self.hidden),
        "down": normal(self.hidden, width),
      }
      for _ in range(self.layers)
    ]
    params = {
      "words": normal(self.vocabulary, width),
      "places": normal(self.length, width),
      "layers": layers,
    }
    zeros = jax.tree.map(np.zeros_like, params)
    return {"params": params, "mean": zeros, "variance": zeros, "step": np.int32(0)}

  def tokens(self, seed: int) -> np.ndarray:
    shape = (self.batch, self.length + 1)
    tokens = np.random.default_rng(seed).integers(0, self.vocabulary, shape, np.int32)
    tokens[-1, 1] = self.vocabulary - 1  # The row next to the padding.
    return tokens


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
  return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale


def loss(params: Any, tokens: jax.Array, key: jax.Array) -> jax.Array:
  x = params["words"][tokens[:, :-1]] + params["places"]
  x *= jax.random.bernoulli(key, 0.9, x.shape) / 0.9
  for layer in params["layers"]:
    q, k, v = jnp.einsum("btw,swhd->sbthd", _norm(x, layer["norms"][0]), layer["qkv"])
    x += jnp.einsum(
      "bthd,hdw->btw", jax.nn.dot_product_attention(q, k, v, is_causal=True), layer["out"]
    )
    x += jax.nn.gelu(_norm(x, layer["norms"][1]) @ layer["up"]) @ layer["down"]
  log_odds = jax.nn.log_softmax(x @ params["words"].T)
  return -jnp.take_along_axis(log_odds, tokens[:, 1:, None], -1).mean()


def train_step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
  """Adam, on gradients clipped by their global norm."""
  step = state["step"] + 1
  key = jax.random.fold_in(jax.random.key(0), step)
  value, grads = jax.value_and_grad(loss)(state["params"], tokens, key)
  norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
  grads = jax.tree.map(lambda g: g / jnp.maximum(norm, 1), grads)
  mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["mean"], grads)
  variance = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, state["variance"], grads)

  def update(p: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
    return p - 1e-2 * m / (1 - 0.9**step) / (jnp.sqrt(v / (1 - 0.99**step)) + 1e-5)

  params = jax.tree.map(update, state["params"], mean, variance)
  return {"params": params, "mean": mean, "variance": variance, "step": step}, value
