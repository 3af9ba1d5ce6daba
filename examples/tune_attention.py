"""Chooses the blocks of JAX's TPU flash attention for a v6e, without one."""

import itertools

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, flash_attention

import smalti

CHIP = "tpu-v6e"
QKV = [jax.ShapeDtypeStruct((4, 16, 8192, 128), jnp.bfloat16)] * 3  # Batch, heads, tokens, size.
SIZES = 128, 512, 1024, 2048, 4096


def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, block_q: int, block_k: int) -> jax.Array:
  blocks = BlockSizes(block_q=block_q, block_k_major=block_k, block_k=block_k, block_b=1)
  return flash_attention(q, k, v, causal=True, sm_scale=128**-0.5, block_sizes=blocks)


def main() -> None:
  candidates = [{"block_q": q, "block_k": k} for q, k in itertools.product(SIZES, SIZES)]
  ranking = smalti.tune(attention, candidates, *QKV, chip=CHIP)
  print(f"Causal attention on bf16{list(QKV[0].shape)}, on a {CHIP}\n\nblock_q  block_k      time")
  doubtful = [candidate for candidate, _ in ranking.doubtful]
  for candidate, seconds in ranking:
    note = "  may not fit in VMEM" * (candidate in doubtful)
    print(f"{candidate['block_q']:7}  {candidate['block_k']:7}  {seconds * 1e3:5.1f} ms{note}")
  for candidate, reason in ranking.refused:
    print(f"{candidate['block_q']:7}  {candidate['block_k']:7}  {reason}")
  best = next(candidate for candidate, _ in ranking if candidate not in doubtful)
  print(
    f"\nWhere the best still loses time:\n\n{smalti.profile(attention, *QKV, chip=CHIP, **best)}"
  )


if __name__ == "__main__":
  main()
