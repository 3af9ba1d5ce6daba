"""A kernel's error in one process is an exception in each."""

import socket
import subprocess
import sys

from absl.testing import absltest

_WORKER = """
import functools, sys
import jax, numpy as np, smalti
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxlib import _jax

gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
  sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
  cluster_detection_method="deactivate",
)
smalti.enable()
mesh = jax.sharding.Mesh(jax.devices(), ("x",))

def kernel(at_ref, o_ref):
  o_ref[at_ref[0]] = 1

one = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1,), np.int32))
psum = lambda x: lax.psum(x, "x")
sharded = lambda f: jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
count = lambda step: lax.while_loop(lambda n: n[0] != 4, lambda n: n + step(), np.int32([0]))

for f in (
  sharded(lambda at: 4 * one(at)),
  lambda at: sharded(one)(at).sum(),
  sharded(lambda at: count(lambda: one(at) + 0 * psum(at))),
  sharded(lambda at: count(psum(one(at)).copy)),
  sharded(lambda at: lax.cond(one(at)[0] > 0, psum, abs, at + 1)),
  lambda at: count(lambda: sharded(one)(at).sum()),
):
  f = jax.jit(f)
  for at in np.int32([[0, 0, 0, 9], [0, 0, 0, 0]]):
    at = jax.make_array_from_callback((4,), jax.NamedSharding(mesh, P("x")), at.__getitem__)
    try:
      print("result", np.asarray(f(at).addressable_data(0)).item())
    except (ValueError, jax.errors.JaxRuntimeError) as error:
      print("result", "out of bounds write to `o_ref`: [9:10]" in str(error) or error)

# A mesh that is no larger than one process's share, and yet in both.
mesh = jax.sharding.Mesh(jax.devices()[1:3], ("x",))
zeros = jax.make_array_from_callback((2,), jax.NamedSharding(mesh, P("x")), lambda _: np.int32([0]))
print("across", jax.jit(lambda at: sharded(one)(at).sum())(zeros))

def signal(at_ref, o_ref, sem):
  pl.semaphore_signal(sem, device_id=(1 - lax.axis_index("x"),))
  pl.semaphore_wait(sem)

scratch = [pltpu.SemaphoreType.REGULAR]
peers = pl.pallas_call(signal, jax.ShapeDtypeStruct((1,), np.int32), scratch_shapes=scratch)
try:
  jax.jit(sharded(peers))(zeros)
except NotImplementedError as error:
  print("across", "must all be in one process" in str(error))
"""


class ProcessesTest(absltest.TestCase):
  def test_error_then_success(self):
    with socket.create_server(("127.0.0.1", 0)) as free:
      address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", _WORKER, address]
    workers = [subprocess.Popen([*command, i], stdout=subprocess.PIPE, text=True) for i in "01"]
    for worker in workers:
      self.addCleanup(worker.kill)
    for worker in workers:
      lines = worker.communicate(timeout=120)[0].splitlines()
      results = [line for line in lines if line.startswith("result")]
      self.assertEqual((results, worker.returncode), (["result True", "result 4"] * 6, 0))
      self.assertContainsSubsequence(lines, ["across 2", "across True"])


if __name__ == "__main__":
  absltest.main()
