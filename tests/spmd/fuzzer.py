"""Checks random programs, shapes, meshes and specs against one device.

All padding that the plan does not vouch for is filled with NaN or extreme integers after every op.
An uneven result then goes through one of its own operations, with its padding filled likewise.

  python -m smalti.tests.spmd.fuzzer --programs 2000 --first_seed 0
"""

import argparse
import functools
import random
import sys
import traceback
import warnings
from unittest import mock

import jax
import numpy as np

import smalti
from smalti import partitioning
from smalti.jaxlib_ext.arrays import operations, uneven
from smalti.tests.spmd import random_operations, random_programs
from smalti.xla_spmd import api
from smalti.xla_spmd import partition_test_util as devices

_POISONING = functools.partial(api.Partitioned, poison=True)


def check(seed: int) -> None:
  with smalti.enabled(random_programs.chip_of(seed)):
    program = random_programs.generate(seed)
    try:
      _check(program, seed)
    except Exception as e:
      e.add_note(
        f"seed {seed}: mesh {program.mesh}, shapes {[x.shape for x in program.args]}, "
        f"in_specs {program.in_specs}, {program.steps}, out_specs {program.out_specs}"
      )
      raise


def _check(program: random_programs.Program, seed: int) -> None:
  mesh = devices.mesh(*program.mesh, explicit=seed % 4 == 0)
  options = {"mesh": mesh, "in_specs": program.in_specs}
  args = program.args
  if seed % 5 == 0:  # As under `jax.jit`: the arguments bring their shardings, and are donated.
    options = {"donate_argnums": range(len(args))}
    args = [
      smalti.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(args, program.in_specs)
    ]
  f = api.Partitioned(
    program.function,
    out_specs=program.out_specs,
    analyze_kernel=partitioning.analyze_kernel,
    poison=True,
    **options,
  )
  with warnings.catch_warnings():
    warnings.filterwarnings("error", ".* is replicated")
    warnings.filterwarnings("ignore", ".* is replicated .* in the kernel|Some donated buffers")
    f.plan(*args)
    results = f(*args)
  expected = jax.jit(program.function)(*program.args)
  for got, want, spec in zip(results, expected, program.out_specs, strict=True):
    assert spec is None or got.sharding.spec == spec, got.sharding
    _assert_equal(got, want)
  if isinstance(got, smalti.UnevenArray) and got.size:
    _check_operation(got, want, seed)


def _check_operation(array: smalti.UnevenArray, whole: jax.Array, seed: int) -> None:
  name, operation = random_operations.draw(random.Random(seed), array.shape)
  junk = np.nan if array.dtype == np.float32 else (-1) ** seed * 2**30
  padded = np.full(uneven.storage(array).shape, junk, array.dtype)
  padded[tuple(map(slice, array.shape))] = whole
  poisoned = uneven.wrap(array.shape, array.sharding, jax.device_put(padded, array.sharding))
  try:
    with mock.patch.object(operations, "partitioner", _POISONING):
      jax.tree.map(_assert_equal, operation(poisoned), operation(whole))
      if seed % 4 == 1:
        other = random_programs.Builder(seed + 1)
        target = jax.NamedSharding(devices.mesh(*other.mesh), other.spec(array.ndim))
        _assert_equal(smalti.device_put(poisoned, target), whole)
  except Exception as e:
    e.add_note(f"in the operation {name} of {array!r}")
    raise


def _assert_equal(got, want) -> None:
  assert (got.shape, got.dtype) == (want.shape, want.dtype), got
  for shard in got.addressable_shards:  # Every replica, not just the first.
    # An uneven shard's `data` would compile a slice for each device.
    held = np.asarray(shard._padded if hasattr(shard, "_padded") else shard.data)
    part = np.asarray(want)[shard.index]
    np.testing.assert_array_equal(held[tuple(map(slice, part.shape))], part)


def main() -> int:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--programs", type=int, default=2000)
  parser.add_argument("--first_seed", type=int, default=0)
  parser.add_argument("--quick_compile", action="store_true", help="turn XLA's optimiser down")
  flags = parser.parse_args()
  jax.config.update("jax_disable_most_optimizations", flags.quick_compile)
  failed = []
  for seed in range(flags.first_seed, flags.first_seed + flags.programs):
    try:
      check(seed)
    except Exception:
      failed.append(seed)
      traceback.print_exc(limit=-4)
    if seed % 50 == 49:
      jax.clear_caches()
      print(f"seed {seed}: {len(failed)} failures so far", flush=True)
  print(f"{flags.programs} programs, failing seeds: {failed}")
  return bool(failed)


if __name__ == "__main__":
  sys.exit(main())
