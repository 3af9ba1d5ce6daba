"""A serialized executable runs in a new process, unless its code would go wrong there."""

import dataclasses
import pickle
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest
from jax.experimental import serialize_executable

import smalti
from smalti.jaxlib_ext import jit
from smalti.mosaic.cpu.llvm import target
from smalti.tests import kernels

_X = np.ones((8, 128), np.float32)
_LOADER = """
import pickle, sys
import numpy as np, smalti
from jax.experimental import serialize_executable
smalti.enable()
loaded = serialize_executable.deserialize_and_load(*pickle.load(sys.stdin.buffer))
print(loaded(np.ones((8, 128), np.float32)).sum())
"""


def _serialized():
  with smalti.enabled():
    compiled = jax.jit(kernels.in_kernel(lambda x: 3 * x)).lower(_X).compile()
  return serialize_executable.serialize(compiled)


class SerializedTest(absltest.TestCase):
  def test_in_a_process_that_has_compiled_nothing(self):
    command = [sys.executable, "-P", "-c", _LOADER]
    done = subprocess.run(command, input=pickle.dumps(_serialized()), capture_output=True)
    self.assertEqual(done.stdout, b"3072.0\n", done.stderr)

  def test_code_for_another_runtime_is_refused(self):
    with mock.patch.object(jit, "_runtime_digest", lambda: "another"):
      serialized = _serialized()
    with self.assertRaisesRegex(ValueError, "Another version of Smalti"):
      serialize_executable.deserialize_and_load(*serialized)

  def test_code_for_instructions_that_the_processor_lacks_is_refused(self):
    more = jit._processor_features() | {"teleport"}
    with mock.patch.object(jit, "_processor_features", lambda: more):
      serialized = _serialized()
    with self.assertRaisesRegex(ValueError, "a processor with teleport"):
      serialize_executable.deserialize_and_load(*serialized)

  def test_instructions_that_the_code_does_not_use_are_not_asked_for(self):
    host, more = target.host(), jit._processor_features() | {"f16c"}
    masked = dataclasses.replace(host, features=f"{host.features},-f16c")
    with mock.patch.object(target, "host", lambda: masked):
      with mock.patch.object(jit, "_processor_features", lambda: more):
        serialized = _serialized()
    with mock.patch.object(jit, "_processor_features", lambda: more - {"f16c"}):
      loaded = serialize_executable.deserialize_and_load(*serialized)
    np.testing.assert_array_equal(loaded(_X), 3 * _X)


if __name__ == "__main__":
  absltest.main()
