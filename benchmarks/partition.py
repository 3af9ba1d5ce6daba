"""`smalti.partition` beside XLA's own partitioner: bytes, step time, memory and planning time.

Exits with 1 if a target is missed. Name sections (`steps`, `memory`, `donation`, `calls`,
`planning`) to run only those.
"""

import dataclasses
import functools
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import smalti
from smalti.tests.spmd import transformer
from smalti.xla_spmd import partition_test_util as devices

MAX_TIME_RATIO = 1.1
MAX_MEMORY_RATIO = 1.1
MAX_PLANNING_SECONDS = 2
MAX_CALL_RATIO = 2
ROUNDS = 40


@dataclasses.dataclass(frozen=True)
class Workload:
  name: str
  function: Callable[..., Any]
  mesh: tuple[int, ...]
  args: Sequence[Any]
  in_specs: Any
  out_specs: Any


def normal(*shape: int) -> np.ndarray:
  return np.random.default_rng(0).standard_normal(shape, np.float32)


def mlp_step(weights: Any, x: jax.Array) -> Any:
  def loss(weights: Any) -> jax.Array:
    return jnp.mean((jax.nn.relu(x @ weights[0]) @ weights[1] - x) ** 2)

  return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))


def diffuse(x: jax.Array) -> jax.Array:
  def step(_: int, x: jax.Array) -> jax.Array:
    return sum((jnp.roll(x, shift, axis) for shift in (1, -1) for axis in (0, 1)), x) / 5

  return lax.fori_loop(0, 4, step, x)


def convolution_gradients(x: jax.Array, w: jax.Array) -> Any:
  def loss(x: jax.Array, w: jax.Array) -> jax.Array:
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jnp.sum(y**2)

  return jax.grad(loss, (0, 1))(x, w)


def embedding_gradient(table: jax.Array, tokens: jax.Array) -> jax.Array:
  return jax.grad(lambda table: jnp.sum(jnp.tanh(table[tokens])))(table)


def workloads() -> list[Workload]:
  x, y, columns = P("x"), P("y"), P(None, "x")
  model = transformer.Model(8192, 256, 4, 1024, 2, 6, 64)
  state, training = model.state_specs(), (model.initial_state(), model.tokens(0))
  mlp = ([normal(512, 2048), normal(2048, 512)], normal(512, 512))
  split, image = [P(None, "y"), y], (normal(2, 128, 128, 16), normal(3, 3, 16, 16))
  training_specs, by_rows = ((state, x), (state, P())), (columns, P())
  lookup = (normal(32768, 128), np.arange(4096, dtype=np.int32) * 7)
  halves, square = (normal(1 << 22), normal(1 << 16)), [normal(2048, 2048)]
  return [
    Workload("transformer step", transformer.train_step, (3, 2), training, *training_specs),
    Workload("MLP step, data and tensor", mlp_step, (2, 2), mlp, (split, x), split),
    Workload("MLP step, sharded weights", mlp_step, (4,), mlp, x, x),
    Workload("embedding gradient", embedding_gradient, (4,), lookup, (x, P()), x),
    Workload("convolution gradients", convolution_gradients, (4,), image, by_rows, by_rows),
    Workload("stencil", diffuse, (2, 2), square, P("x", "y"), P("x", "y")),
    Workload("softmax", jax.nn.softmax, (4,), square, columns, columns),
    Workload("transpose", lambda x: x.T + x, (4,), square, x, x),
    Workload("concatenate", lambda *xs: jnp.concatenate(xs), (4,), halves, x, x),
  ]  # fmt: skip


def bytes_sent(hlo: str, num_devices: int) -> float:
  """What the average device sends if each collective in the text runs once, on a ring."""
  total = 0.0
  kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
  for result, kind, rest in re.findall(rf"= (.*?) ({kinds})\((.*)", hlo):
    size = sum(
      int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
      for bits, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
    )
    if kind == "collective-permute":
      pairs = re.findall(r"\{(\d+),(\d+)\}", rest)
      total += size * sum(a != b for a, b in pairs) / num_devices
    else:
      group = _group_size(rest)
      total += size * (group - 1) / group * {"all-reduce": 2, "reduce-scatter": group}.get(kind, 1)
  return total


def _group_size(attributes: str) -> int:
  if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
    return listed[1].count(",") + 1
  if tiled := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
    return int(tiled[1])
  if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
    sizes = dict(re.findall(r"('\w+')=(\d+)", named[1]))
    return math.prod(int(sizes[axis]) for axis in named[2].split(","))
  raise ValueError(f"unknown form of replica groups: {attributes}")


def least_seconds(calls: Sequence[Callable[[], Any]]) -> list[float]:
  """The calls take turns, so that a busy moment hurts them alike."""
  best = [math.inf] * len(calls)
  for _ in range(ROUNDS):
    for n, call in enumerate(calls):
      start = time.perf_counter()
      jax.block_until_ready(call())
      best[n] = min(best[n], time.perf_counter() - start)
  return best


def shardings(mesh: jax.sharding.Mesh, specs: Any) -> Any:
  return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)


def compare_steps() -> bool:
  print(
    "| Program | Mesh | Bytes sent | XLA's | Step (ms) | Over XLA's |\n|---|---|---|---|---|---|"
  )
  met = True
  for w in workloads():
    mesh = devices.mesh(*w.mesh)
    ours = smalti.partition(w.function, mesh=mesh, in_specs=w.in_specs, out_specs=w.out_specs)
    theirs = jax.jit(w.function, out_shardings=shardings(mesh, w.out_specs))
    args = jax.device_put(tuple(w.args), shardings(mesh, w.in_specs))
    for got, want in zip(jax.tree.leaves(ours(*args)), jax.tree.leaves(theirs(*args))):
      np.testing.assert_allclose(got, want, atol=2e-3 * np.abs(want).max())
    texts = [f.lower(*args).compile().as_text() for f in (ours, theirs)]
    sent, peer_sent = (bytes_sent(text or "", mesh.size) for text in texts)
    seconds, peer_seconds = least_seconds([lambda f=f: f(*args) for f in (ours, theirs)])  # type: ignore[misc]
    print(
      f"| {w.name} | {'x'.join(map(str, w.mesh))} | {sent:,.0f} | {peer_sent:,.0f} "
      f"| {seconds * 1e3:.1f} | {seconds / peer_seconds:.2f} |",
      flush=True,
    )
    met &= sent <= peer_sent and seconds <= MAX_TIME_RATIO * peer_seconds
  return met


def compare_memory() -> bool:
  """An MLP's training step with its hidden units split, as XLA's buffer assignment counts it."""
  print("| Devices | MB on each | Times k, over one device | Over XLA's |\n|---|---|---|---|")
  shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in ((256, 32768), (32768, 256), (256, 256))]
  args, specs = (shapes[:2], shapes[2]), ([P(None, "x"), P("x")], P())

  def footprint(f: Any) -> int:
    usage = f.lower(*args).compile().memory_analysis()
    return usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes

  met, whole = True, footprint(jax.jit(mlp_step))
  for count in (1, 2, 3, 4, 7, 8):
    mesh = devices.mesh(count)
    used = footprint(smalti.partition(mlp_step, mesh=mesh, in_specs=specs, out_specs=specs[0]))
    versus = "XLA refuses"
    if shapes[1].shape[0] % count == 0:
      ins = shardings(mesh, specs)
      versus = f"{used / footprint(jax.jit(mlp_step, in_shardings=ins, out_shardings=ins[0])):.2f}"
    print(f"| {count} | {used / 1e6:.1f} | {used * count / whole:.2f} | {versus} |", flush=True)
    met &= used * count <= MAX_MEMORY_RATIO * whole
  return met


def compare_donation() -> bool:
  """A transformer's training step whose state is donated, as XLA's buffer assignment counts it."""
  model = transformer.Model(8192, 256, 4, 1024, 2, 6, 64)
  mesh = devices.mesh(3, 2)
  state = jax.device_put(model.initial_state(), shardings(mesh, model.state_specs()))
  tokens = jax.device_put(model.tokens(0), shardings(mesh, P("x")))

  def peak(transform: Callable[..., Any], donated: tuple[int, ...]) -> int:
    step = transform(transformer.train_step, donate_argnums=donated)
    usage = step.lower(state, tokens).compile().memory_analysis()
    held = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return held + usage.temp_size_in_bytes

  print("| State | MB on each device | Under `jax.jit` | Ratio |\n|---|---|---|---|")
  for name, donated in ("kept", ()), ("donated", (0,)):
    used, peer = peak(smalti.partition, donated), peak(jax.jit, donated)
    print(f"| {name} | {used / 1e6:.1f} | {peer / 1e6:.1f} | {used / peer:.2f} |", flush=True)
  smalti.partition(transformer.train_step, donate_argnums=0)(state, tokens)
  return used <= MAX_MEMORY_RATIO * peer and all(x.is_deleted() for x in jax.tree.leaves(state))


def compare_calls() -> bool:
  """A call that has next to nothing to compute, on a pytree of 200 leaves."""
  print("| Devices | Leaves | A call (µs) | Over `jax.jit` on even leaves |\n|---|---|---|---|")

  def step(state: Any) -> Any:
    return jax.tree.map(jnp.negative, state)

  met = True
  for count in (1, 4):
    rows = shardings(devices.mesh(count), P("x"))
    kinds = {"even": 8, "uneven": 7} if count > 1 else {"even": 8}
    states = [
      {f"w{n}": smalti.device_put(normal(size, 4), rows) for n in range(200)}
      for size in kinds.values()
    ]
    ours, theirs = smalti.partition(step), jax.jit(step)
    calls = [functools.partial(ours, state) for state in states]
    peer, *times = least_seconds([functools.partial(theirs, states[0]), *calls])
    for kind, seconds in zip(kinds, times):
      print(f"| {count} | {kind} | {seconds * 1e6:,.0f} | {seconds / peer:.2f} |", flush=True)
    met &= max(times) <= MAX_CALL_RATIO * peer
  return met


def time_planning() -> bool:
  print("| Ops | `f.plan` (s) | JAX's tracing (s) | µs an op, less tracing |\n|---|---|---|---|")
  mesh = jax.sharding.AbstractMesh((32, 32), ("x", "y"))
  args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((1000, 4099), (4099, 4099))]
  met = True
  for count in (1000, 3000, 10000, 30000):

    def layers(x: jax.Array, w: jax.Array) -> jax.Array:
      for _ in range(count // 10):
        x = jnp.tanh(x @ w) * 2 + x
        x = lax.concatenate([x[3:], x[:3]], 0) - x.sum(1, keepdims=True)
      return x

    plans, traces = [], []
    for _ in range(3):
      start = time.process_time()
      ops = len(jax.make_jaxpr(lambda *xs: layers(*xs))(*args).eqns)
      traces.append(time.process_time() - start)
      start = time.process_time()
      smalti.partition(layers, mesh=mesh, in_specs=(P("x", "y"), P("y"))).plan(*args)
      plans.append(time.process_time() - start)
    plan, trace = min(plans), min(traces)
    print(f"| {ops:,} | {plan:.2f} | {trace:.2f} | {(plan - trace) / ops * 1e6:.0f} |", flush=True)
    met &= count > 10000 or plan < MAX_PLANNING_SECONDS
  return met


def main(names: Sequence[str]) -> int:
  sections = {
    "steps": compare_steps,
    "memory": compare_memory,
    "donation": compare_donation,
    "calls": compare_calls,
    "planning": time_planning,
  }
  missed = []
  for name in names or sections:
    missed += [] if sections[name]() else [name]
    print()
  print(f"Targets missed: {', '.join(missed)}" if missed else "All targets met.")
  return bool(missed)


if __name__ == "__main__":
  sys.exit(main(sys.argv[1:]))
