"""libtpu's verdict on generated kernels, through JAX alone: a line of JSON for each.

Usage: oracle.py TOPOLOGY SEED FIRST STOP
"""

import json
import os
import sys

import jax
from jax.experimental import topologies

from smalti.tests.libtpu import generated_kernels


def main(topology, seed, first, stop):
  os.environ.update(TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1", TPU_LOG_DIR="disabled")
  mesh = jax.sharding.Mesh(topologies.get_topology_desc(topology, "tpu").devices[:1], ("x",))
  sharding = jax.NamedSharding(mesh, jax.P())
  for index in range(int(first), int(stop)):
    _, function, types = generated_kernels.generate(int(seed), index)
    args = [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=sharding) for t in types]
    try:
      with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jax.jit(function).lower(*args).compile()
      complaint = None
    except Exception as error:
      complaint = f"{type(error).__name__}: {error}"
    print(json.dumps(complaint), flush=True)


if __name__ == "__main__":
  main(*sys.argv[1:])
