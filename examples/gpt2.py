"""GPT-2 on several CPU devices, with JAX's TPU attention kernels and no shard_map.

Prefill runs flash attention, and decoding runs paged attention. `smalti.partition` spreads the
heads, the MLP and the vocabulary over the devices, whether or not their number divides those.
"""

import argparse
import functools
import json
import pathlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

import smalti

PAGE, BLOCK = 16, 128  # Tokens in a page of the cache, and in a block of either kernel.
Tree = Any
Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values: [heads, tokens, size].

# The dimension of each weight that is split over the devices. Other weights are replicated.
SPLIT = {
  "wte.weight": P("model"),
  "attn.c_attn.weight": P(None, None, "model"),
  "attn.c_attn.bias": P(None, "model"),
  "attn.c_proj.weight": P("model"),
  "mlp.c_fc.weight": P(None, "model"),
  "mlp.c_fc.bias": P("model"),
  "mlp.c_proj.weight": P("model"),
}


def layer_norm(x: jax.Array, w: Tree, name: str) -> jax.Array:
  return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def transformer(
  w: Tree, tokens: jax.Array, positions: jax.Array, attend: Callable[..., jax.Array]
) -> jax.Array:
  """`attend(layer, q, k, v)` takes and gives arrays of [heads, tokens, size]."""
  x = w["wte.weight"][tokens] + w["wpe.weight"][positions]
  for i, layer in enumerate(w["layers"]):
    qkv = jnp.einsum("te,echd->chtd", layer_norm(x, layer, "ln_1"), layer["attn.c_attn.weight"])
    q, k, v = qkv + layer["attn.c_attn.bias"][:, :, None]
    heads = attend(i, q * q.shape[-1] ** -0.5, k, v)
    x += jnp.einsum("htd,hde->te", heads, layer["attn.c_proj.weight"]) + layer["attn.c_proj.bias"]
    hidden = layer_norm(x, layer, "ln_2") @ layer["mlp.c_fc.weight"] + layer["mlp.c_fc.bias"]
    x += jax.nn.gelu(hidden) @ layer["mlp.c_proj.weight"] + layer["mlp.c_proj.bias"]
  return layer_norm(x, w, "ln_f")


def prefill(w: Tree, cache: Cache, tokens: jax.Array, length: jax.Array) -> tuple[jax.Array, Cache]:
  """Takes the prompt, padded to whole blocks. Returns the next token, and the filled cache."""

  def attend(i: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    cache[i] = cache[i][0].at[:, : len(tokens)].set(k), cache[i][1].at[:, : len(tokens)].set(v)
    return flash_attention(q[None], k[None], v[None], causal=True)[0]

  x = transformer(w, tokens, jnp.arange(len(tokens)), attend)
  return jnp.argmax(w["wte.weight"] @ x[length - 1]), cache


def decode(w: Tree, cache: Cache, token: jax.Array, length: jax.Array) -> tuple[jax.Array, Cache]:
  """Takes the token that follows `length` others. Returns the one after it, and the cache."""

  def one_head(qkv: Sequence[jax.Array]) -> jax.Array:
    q, k, v = qkv[0][None], *(x.reshape(1, -1, PAGE, x.shape[-1]) for x in qkv[1:])
    table, lengths = jnp.arange(k.shape[1])[None], length[None] + 1
    return paged_attention(q, k, v, lengths, table, pages_per_compute_block=BLOCK // PAGE)[0]

  def attend(i: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    cache[i] = cache[i][0].at[:, length].set(k[:, 0]), cache[i][1].at[:, length].set(v[:, 0])
    # The kernel prefetches from one head into the next, so only separate calls can be split.
    return jax.lax.map(one_head, (q, *cache[i]))

  x = transformer(w, token[None], length[None], attend)
  return jnp.argmax(w["wte.weight"] @ x[0]), cache


def generate(w: Tree, prompt: Sequence[int], count: int, devices: int) -> Iterator[int]:
  """Yields the `count` tokens of the greedy continuation."""
  mesh = jax.make_mesh((devices,), ("model",))
  specs = jax.tree.map_with_path(lambda path, _: SPLIT.get(path[-1].key, P()), w)
  w = jax.tree.map(lambda x, spec: smalti.device_put(x, jax.NamedSharding(mesh, spec)), w, specs)
  spread = functools.partial(
    smalti.partition, mesh=mesh, in_specs=(specs, P("model"), P(), P()), out_specs=(P(), P("model"))
  )
  heads, size = w["layers"][0]["attn.c_proj.weight"].shape[:2]
  empty = np.zeros((heads, -(-(len(prompt) + count) // BLOCK) * BLOCK, size), np.float32)
  padded = np.pad(np.array(prompt, np.int32), (0, -len(prompt) % BLOCK))

  cache = [(empty, empty)] * len(w["layers"])
  token, cache = spread(prefill)(w, cache, padded, np.int32(len(prompt)))
  yield int(token)
  step = spread(decode)
  for length in range(len(prompt), len(prompt) + count - 1):
    token, cache = step(w, cache, token, np.int32(length))
    yield int(token)


def arrange(tensors: Mapping[str, np.ndarray], config: Mapping[str, int]) -> Tree:
  """A checkpoint's weights by layer, with the heads as a dimension of their own."""
  tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
  width, heads = config["n_embd"], config["n_head"]
  shapes = {
    "attn.c_attn.weight": (width, 3, heads, -1),
    "attn.c_attn.bias": (3, heads, -1),
    "attn.c_proj.weight": (heads, -1, width),
  }
  parts = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
  names = [f"{part}.{kind}" for part in parts for kind in ("weight", "bias")]
  layers = [{n: tensors[f"h.{i}.{n}"] for n in names} for i in range(config["n_layer"])]
  return {
    **{name: tensors[name] for name in ("wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias")},
    "layers": [{n: x.reshape(shapes.get(n, x.shape)) for n, x in l.items()} for l in layers],
  }


def load(model: str) -> tuple[Tree, Any]:
  """The weights and the tokenizer, from a folder or else from Hugging Face."""
  import huggingface_hub
  import safetensors.numpy
  import tokenizers

  def file(name: str) -> str:
    local = pathlib.Path(model).is_dir()
    return f"{model}/{name}" if local else huggingface_hub.hf_hub_download(model, name)

  config = json.loads(pathlib.Path(file("config.json")).read_text())
  weights = arrange(safetensors.numpy.load_file(file("model.safetensors")), config)
  return weights, tokenizers.Tokenizer.from_file(file("tokenizer.json"))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
  parser.add_argument("--devices", type=int, default=5)
  parser.add_argument("--tokens", type=int, default=12)
  parser.add_argument("--prompt", default="The best way to learn how a compiler works is")
  args = parser.parse_args()
  if args.devices < 1 or args.tokens < 1 or not args.prompt:
    parser.error("--devices and --tokens must be positive, and --prompt must not be empty")
  jax.config.update("jax_num_cpu_devices", args.devices)
  smalti.enable("tpu-v5e")

  weights, tokenizer = load(args.model)
  tokens = tokenizer.encode(args.prompt).ids
  if len(tokens) + args.tokens > (limit := len(weights["wpe.weight"])):
    parser.error(f"the prompt and its continuation must fit in {limit} tokens")
  times = [time.perf_counter()]
  for token in generate(weights, list(tokens), args.tokens, args.devices):
    tokens.append(token)
    times.append(time.perf_counter())
  print(tokenizer.decode(tokens, skip_special_tokens=False))
  steps = np.diff(times)  # The first two include compiling prefill and decode.
  rate = f", then {1 / np.median(steps[2:]):.1f} tokens/s" if len(steps) > 2 else ""
  print(f"\nOn {args.devices} device(s): first token after {steps[0]:.1f} s{rate}")


if __name__ == "__main__":
  main()
