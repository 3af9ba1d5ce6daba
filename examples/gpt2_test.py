"""The GPT-2 example with small random weights, against the same model in plain JAX."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import smalti
from smalti.examples import gpt2

jax.config.update("jax_num_cpu_devices", 5)

_HEADS, _WIDTH, _LAYERS, _VOCABULARY, _CONTEXT = 4, 256, 2, 211, 256


def _checkpoint():
  rng = np.random.default_rng(0)
  shapes = {"wte.weight": (_VOCABULARY, _WIDTH), "wpe.weight": (_CONTEXT, _WIDTH)}
  norms = ["ln_f", *(f"h.{i}.ln_{j}" for i in range(_LAYERS) for j in (1, 2))]
  shapes |= {f"{name}.{kind}": (_WIDTH,) for name in norms for kind in ("weight", "bias")}
  sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
  for i in range(_LAYERS):
    for name, (rows, columns) in sizes.items():
      shapes[f"h.{i}.{name}.weight"] = rows * _WIDTH, columns * _WIDTH
      shapes[f"h.{i}.{name}.bias"] = (columns * _WIDTH,)
  tensors = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
  return tensors | {f"{name}.weight": tensors[f"{name}.weight"] + 1 for name in norms}


@jax.jit
def _logits(tensors, tokens):
  def norm(x, name):
    x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

  def dense(x, name):
    return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

  x = tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
  for layer in (f"h.{i}" for i in range(_LAYERS)):
    qkv = jnp.split(dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3, -1)
    q, k, v = (part.reshape(len(x), _HEADS, -1) for part in qkv)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += dense(attended.reshape(x.shape), f"{layer}.attn.c_proj")
    hidden = jax.nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
    x += dense(hidden, f"{layer}.mlp.c_proj")
  return norm(x, "ln_f") @ tensors["wte.weight"].T


class Gpt2Test(parameterized.TestCase):
  # The longer prompt's continuation runs into a second block of the cache.
  @parameterized.parameters((1, 7), (3, 125), (5, 7))
  def test_continues_as_plain_jax_does(self, devices, length):
    tensors = _checkpoint()
    prompt = np.random.default_rng(1).integers(_VOCABULARY, size=length).tolist()
    weights = gpt2.arrange(tensors, {"n_embd": _WIDTH, "n_head": _HEADS, "n_layer": _LAYERS})
    with smalti.enabled("tpu-v5e"), warnings.catch_warnings(action="error", category=UserWarning):
      continuation = list(gpt2.generate(weights, prompt, 8, devices))
    logits = _logits(tensors, np.array(prompt + continuation[:-1]))
    self.assertEqual(continuation, logits[length - 1 :].argmax(-1).tolist())
    self.assertGreater(len(set(continuation)), 2)


if __name__ == "__main__":
  absltest.main()
