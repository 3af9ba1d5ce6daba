"""Trains a Flax transformer with JAX's TPU flash attention on 3 devices, and resumes on 2.

The devices divide neither the batch nor the vocabulary. The losses are those of one device.
"""

import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax import P
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import smalti

WORDS, BATCH, TOKENS, HEADS, WIDTH = 251, 5, 128, 2, 128


class Transformer(nnx.Module):
  def __init__(self, rngs: nnx.Rngs):
    self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
    self.norms = nnx.List(nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
    self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), use_bias=False, rngs=rngs)
    self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(1, 3), rngs=rngs)
    self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
    self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

  def __call__(self, tokens: jax.Array) -> jax.Array:
    x = self.embed(tokens)
    q, k, v = self.qkv(self.norms[0](x)).transpose(2, 0, 3, 1, 4)
    x += self.out(flash_attention(q, k, v, causal=True, sm_scale=q.shape[-1] ** -0.5))
    x += self.down(nnx.gelu(self.up(self.norms[1](x))))
    return self.embed.attend(x)


def loss_of(model: Transformer, tokens: jax.Array) -> jax.Array:
  logits = model(tokens[:, :-1])
  return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train_step(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
  loss, grads = nnx.value_and_grad(loss_of)(model, tokens)
  optimizer.update(model, grads)
  return loss


def batch(step: int) -> np.ndarray:
  """Each row counts up from a random word."""
  starts = np.random.default_rng(step).integers(WORDS, size=(BATCH, 1), dtype=np.int32)
  return (starts + np.arange(TOKENS + 1, dtype=np.int32)) % WORDS


def create() -> tuple[Transformer, nnx.Optimizer]:
  model = Transformer(nnx.Rngs(0))
  return model, nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)


def train(devices: Sequence[Any], steps: int, folder: pathlib.Path) -> list[float]:
  """Goes on from the last checkpoint in `folder`, if there is one, and adds another."""
  mesh = jax.sharding.Mesh(np.array(devices), ("x",))
  rows, whole = jax.NamedSharding(mesh, P("x")), jax.NamedSharding(mesh, P())

  def layout(x: Any) -> jax.ShapeDtypeStruct:
    """The embedding and its moments are split by word."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows if WORDS in x.shape else whole)

  graph, shapes = nnx.split(nnx.eval_shape(create))
  shapes = jax.tree.map(layout, shapes)
  step = smalti.partition(train_step, donate_argnames=("model", "optimizer"))
  with ocp.CheckpointManager(folder) as checkpoints:
    if first := checkpoints.latest_step() or 0:
      restore_args = ocp.checkpoint_utils.construct_restore_args(shapes)
      state = checkpoints.restore(first, args=ocp.args.PyTreeRestore(shapes, restore_args))
    else:
      specs = jax.tree.map(lambda x: x.sharding.spec, shapes)
      state = smalti.partition(lambda: nnx.state(create()), mesh=mesh, out_specs=specs)()
    model, optimizer = nnx.merge(graph, state)
    losses = [
      float(step(model, optimizer, smalti.device_put(batch(n), rows)))
      for n in range(first, first + steps)
    ]
    checkpoints.save(first + steps, args=ocp.args.PyTreeSave(nnx.state((model, optimizer))))
  return losses


def train_on_one_device(steps: int) -> list[float]:
  (model, optimizer), step = create(), nnx.jit(train_step)
  return [float(step(model, optimizer, batch(n))) for n in range(steps)]


def main() -> None:
  jax.config.update("jax_num_cpu_devices", 3)
  smalti.enable("tpu-v5e")
  with tempfile.TemporaryDirectory() as folder:
    losses = train(jax.devices(), 3, pathlib.Path(folder))
    losses += train(jax.devices()[:2], 3, pathlib.Path(folder))
  expected = train_on_one_device(6)
  print("step  devices      loss  on one device")
  for n, (loss, alone) in enumerate(zip(losses, expected)):
    print(f"{n:4}{3 if n < 3 else 2:9}{loss:10.5f}{alone:15.5f}")
  np.testing.assert_allclose(losses, expected, rtol=1e-4)


if __name__ == "__main__":
  main()
