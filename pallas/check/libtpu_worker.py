"""The process that holds libtpu. It answers each line of JSON with one."""

import functools
import json
import os
import sys
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.experimental import topologies

from smalti.pallas.compat import modules


@functools.cache
def _devices(topology: str, config: str) -> list[Any]:
  return topologies.get_topology_desc(topology, "tpu", chip_config_name=config).devices


def _answer(
  module: str, topology: str, config: str, devices: int, overrides: dict[str, int]
) -> dict[str, str | None]:
  try:
    chosen = _devices(topology, config)[:devices]
  except Exception as error:
    return {"unavailable": str(error)}
  options = jax.extend.backend.get_compile_options(
    num_replicas=1,
    num_partitions=devices,
    device_assignment=np.array([chosen]),
    env_options_overrides=overrides,
  )
  try:
    modules.compile_for(chosen, module, options)
  except jax.errors.JaxRuntimeError as error:
    return {"complaint": str(error)}
  return {"complaint": None}


def main() -> None:
  os.environ["TPU_SKIP_MDS_QUERY"] = "1"
  replies = os.fdopen(os.dup(1), "w")
  os.dup2(2, 1)  # Whatever the compiler prints stays out of the replies.
  for line in sys.stdin:
    print(json.dumps(_answer(**json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
  main()
