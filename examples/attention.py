"""Runs JAX's TPU flash attention on the CPU, unmodified, beside `interpret=True` and plain XLA."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import smalti

SHAPE = (1, 8, 1024, 128)  # Batch, heads, tokens, head size.
SCALE = SHAPE[-1] ** -0.5


def kernel(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
  return flash_attention(q, k, v, causal=True, sm_scale=SCALE)


def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
  scores = jnp.where(jnp.tri(q.shape[-2], dtype=bool), q @ k.mT * SCALE, -jnp.inf)
  return jax.nn.softmax(scores) @ v


def timed(function: Callable[..., jax.Array], *args: jax.Array) -> tuple[jax.Array, float]:
  """The result, and the best of three times after compiling."""
  compiled, times = jax.jit(function).lower(*args).compile(), []
  for _ in range(3):
    began = time.perf_counter()
    result = compiled(*args).block_until_ready()
    times.append(time.perf_counter() - began)
  return result, min(times)


def main() -> None:
  qkv = jax.random.normal(jax.random.key(0), (3, *SHAPE))
  with smalti.enabled("tpu-v5e"):
    runs = {"Smalti": timed(kernel, *qkv)}
  runs["plain XLA"] = timed(plain, *qkv)
  # As if the kernel passed interpret=True.
  with pltpu.force_tpu_interpret_mode(True):  # type: ignore[arg-type]
    runs["interpret=True"] = timed(kernel, *qkv)

  print(f"Causal flash attention on f32{list(SHAPE)}\n")
  print(f"{'':16}{'time':>10}{'over Smalti':>14}{'error against jax.numpy':>26}")
  for name, (result, seconds) in runs.items():
    error = jnp.abs(result - runs["plain XLA"][0]).max()
    print(f"{name:16}{seconds * 1e3:7.1f} ms{seconds / runs['Smalti'][1]:13.1f}x{error:26.1e}")


if __name__ == "__main__":
  main()
