"""The example trains over two processes, checkpoints, and resumes on fewer devices."""

import functools
import json
import os
import pathlib
import runpy
import socket
import subprocess
import sys
import tempfile

import jax
import numpy as np
from absl.testing import absltest
from jaxlib import _jax

import smalti

# By its path, since `examples` is no part of `smalti` outside Bazel.
_EXAMPLE = str(pathlib.Path(os.path.abspath(__file__)).parents[2] / "examples/train_transformer.py")


def run_worker(address, number, folder):
  jax.config.update("jax_num_cpu_devices", 2)
  # JAX has no setting for the address of its CPU collectives, and would take the host's name.
  _jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
  )
  jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
  )
  smalti.enable("tpu-v5e")
  train, devices = runpy.run_path(_EXAMPLE)["train"], jax.devices()
  assert [device.process_index for device in devices] == [0, 0, 1, 1]
  losses = train(devices[:3], 2, folder / "saved") + train(devices[1:3], 2, folder / "saved")
  (folder / f"{number}.json").write_text(json.dumps(losses))


class TrainingTest(absltest.TestCase):
  def test_two_processes(self):
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    with socket.create_server(("127.0.0.1", 0)) as server:
      address = f"127.0.0.1:{server.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    workers = []
    for number in "01":
      command = [sys.executable, __file__, "--worker", address, number, folder]
      workers.append(subprocess.Popen(command, env=env))
      self.addCleanup(workers[-1].kill)
    with smalti.enabled("tpu-v5e"):
      expected = runpy.run_path(_EXAMPLE)["train_on_one_device"](4)
    self.assertLess(expected[-1], expected[0])
    self.assertEqual([worker.wait(timeout=600) for worker in workers], [0, 0])
    for number in "01":
      losses = json.loads((folder / f"{number}.json").read_text())
      np.testing.assert_allclose(losses, expected, rtol=1e-4)


if __name__ == "__main__":
  if sys.argv[1:2] == ["--worker"]:
    run_worker(sys.argv[2], int(sys.argv[3]), pathlib.Path(sys.argv[4]))
  else:
    absltest.main()
