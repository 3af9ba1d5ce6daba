import concurrent.futures
import dataclasses
import os
import pathlib
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest
from jax.experimental.compilation_cache import compilation_cache

from smalti.jaxlib_ext import disk_cache, jit, linker
from smalti.jaxlib_ext import kernel_test_util as kernels
from smalti.jaxlib_ext.runtime import _runtime


def constant(value):
  return kernels.program(f"store i32 {value}, ptr %y\n ret i32 0", name="constant", arena_bytes=8)


class JitTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
    self.enterContext(mock.patch.dict(os.environ, SMALTI_CACHE_DIR=str(self.folder)))

  def test_looks_in_the_process_then_on_disk(self):
    code = constant(1)
    key, generate = kernels.key(code), mock.Mock(return_value=code)
    self.assertEqual(jit.load(key, generate).origin, "generated")
    self.assertEqual(jit.load(key, generate).origin, "process")
    kernels.unload_unused()
    kernel = jit.load(key, generate)
    self.assertEqual((kernel.origin, kernel.handle.name), ("disk", "constant"))
    generate.assert_called_once()
    self.assertEqual(jax.jit(lambda x: kernels.run(code, x))(0), 1)

  def test_unusable_entry_is_rebuilt(self):
    code, cache = constant(2), disk_cache.DiskCache(self.folder)
    foreign = dataclasses.replace(code, object_code=b"another format").to_bytes()
    for i, stored in enumerate([b"not a program", b'{"new_field": 1}\n', foreign]):
      cache.put(f"unusable{i}", stored)
      self.assertEqual(jit.load(f"unusable{i}", lambda: code).origin, "generated")
      self.assertEqual(jit.Program.from_bytes(cache.get(f"unusable{i}")), code)

  def test_unused_code_is_unloaded(self):
    kernels.unload_unused()
    before = jit.loaded_count()
    kernels.unload_unused(100)
    self.assertLessEqual(jit.loaded_count(), before)

  def test_an_executable_alone_keeps_its_code(self):
    code = constant(3)
    compiled = jax.jit(lambda x: kernels.run(code, x)).lower(jnp.int32(0)).compile()
    executable = compiled.runtime_executable()
    del compiled
    jax.clear_caches()
    kernels.unload_unused()
    results = executable.execute_sharded([jnp.int32(0)]).disassemble_into_single_device_arrays()
    self.assertEqual(results[0][0], 3)
    del executable, results
    kernels.unload_unused()
    self.assertIsNone(_runtime.find_kernel(kernels.key(code)))

  def test_a_lowering_keeps_its_code(self):
    code = constant(4)
    lowered = jax.jit(lambda x: kernels.run(code, x)).lower(0)
    kernels.unload_unused()
    self.assertEqual(lowered.compile()(0), 4)

  def test_executable_from_jaxs_persistent_cache(self):
    self.addCleanup(compilation_cache.reset_cache)
    settings = {
      "jax_compilation_cache_dir": str(self.folder / "jax"),
      "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
      self.addCleanup(jax.config.update, name, getattr(jax.config, name))
      jax.config.update(name, value)
    compilation_cache.reset_cache()
    code, events = constant(6), []
    listener = lambda event, **_: events.append(event)
    jax.monitoring.register_event_listener(listener)
    self.addCleanup(jax.monitoring.unregister_event_listener, listener)
    for _ in range(2):
      self.assertIsNone(_runtime.find_kernel(kernels.key(code)))
      self.assertEqual(int(jax.jit(lambda x: kernels.run(code, x))(0)), 6)
      jax.clear_caches()
      kernels.unload_unused()
    self.assertIn("/jax/compilation_cache/cache_hits", events)

  def test_threads_get_the_same_code(self):
    code = constant(5)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      loaded = list(pool.map(lambda i: jit.load(f"shared{i // 4}", lambda: code), range(40)))
    self.assertLen({id(kernel.handle) for kernel in loaded}, 10)

  def test_undefined_symbols_are_named(self):
    code = kernels.program(
      "call void @__truncsfbf2()\n call void @getpid()\n ret i32 0",
      extra="declare void @__truncsfbf2()\n declare void @getpid()",
      name="narrow",
    )
    with self.assertRaisesRegex(linker.LinkError, "narrow calls __truncsfbf2, getpid,"):
      jit.load("undefined", lambda: code)

  def test_scratch_limit(self):
    with self.assertRaisesRegex(jit.ScratchLimitError, "huge needs 64.00 GiB.*limit of 2 GiB"):
      jit.load("huge", lambda: jit.Program(b"", arena_bytes=64 << 30, name="huge"))


if __name__ == "__main__":
  absltest.main()
