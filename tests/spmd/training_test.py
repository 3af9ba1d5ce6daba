"""Training on a 3x2 mesh matches one device, in one process and over two."""

import functools
import os
import socket
import subprocess
import sys

import jax
import numpy as np
from absl.testing import absltest
from jax import P
from jaxlib import _jax

import smalti
from smalti.tests.spmd import transformer

_STEPS = 4


def train_and_compare() -> None:
  """Each process builds, keeps and checks only the shards of its own devices."""
  model = transformer.Model()
  mesh = jax.sharding.Mesh(np.array(jax.devices()[:6]).reshape(3, 2), ("x", "y"))
  specs = model.state_specs()
  step = smalti.partition(
    transformer.train_step, mesh=mesh, in_specs=(specs, transformer.TOKENS), out_specs=(specs, P())
  )

  def shard(x, spec):
    return smalti.make_array_from_callback(
      x.shape, jax.NamedSharding(mesh, spec), np.asarray(x).__getitem__
    )

  def compare(got, want):
    assert len(got.addressable_shards) == 6 // jax.process_count()
    for part in got.addressable_shards:
      np.testing.assert_allclose(part.data, np.asarray(want)[part.index], rtol=1e-3, atol=2e-5)

  expected = model.initial_state()
  state = jax.tree.map(shard, expected, specs)
  for seed in range(_STEPS):
    tokens = model.tokens(seed)
    state, loss = step(state, shard(tokens, transformer.TOKENS))
    expected, expected_loss = jax.jit(transformer.train_step)(expected, tokens)
    compare(loss, expected_loss)
  jax.tree.map(compare, state, expected)

  words = state["params"]["words"]
  assert isinstance(words, smalti.UnevenArray)
  assert {len(part.data) for part in words.addressable_shards} == {25129, 25128}
  assert "all-gather" not in step.lower(state, tokens).compile().as_text()
  moved = smalti.device_put(words, jax.NamedSharding(mesh, P(("x", "y"))))
  compare(moved, expected["params"]["words"])


def run_worker(address: str, number: int) -> None:
  jax.config.update("jax_num_cpu_devices", 3)
  # JAX has no setting for the address of its CPU collectives, and would take the host's name.
  _jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
  )
  jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)
  assert jax.process_count() == 2
  train_and_compare()


class TrainingTest(absltest.TestCase):
  def test_one_process(self):
    from smalti.xla_spmd import (
      partition_test_util as devices,
    )  # A worker must not get its eight devices.

    self.assertEqual(devices.mesh(3, 2).size, 6)
    train_and_compare()

  def test_two_processes(self):
    with socket.create_server(("127.0.0.1", 0)) as server:
      address = f"127.0.0.1:{server.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    workers = []
    for number in range(2):
      workers.append(
        subprocess.Popen([sys.executable, __file__, "--worker", address, str(number)], env=env)
      )
      self.addCleanup(workers[-1].kill)
    self.assertEqual([worker.wait(timeout=600) for worker in workers], [0, 0])


if __name__ == "__main__":
  if sys.argv[1:2] == ["--worker"]:
    run_worker(sys.argv[2], int(sys.argv[3]))
  else:
    absltest.main()
