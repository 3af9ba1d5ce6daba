"""Pins the public interface. Programs written against it must keep working, so lines may be added
here, and none may change."""

import inspect

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl

import smalti
from smalti.cli import main
from smalti.pallas import chips

_FUNCTIONS = {
  "enable": "(chip=None, *, sanitize=False, fallback=False, strict=False)",
  "enabled": "(chip=None, *, sanitize=False, fallback=False, strict=False)",
  "disable": "()",
  "check": "(fn, /, *args, chip='tpu-v5e', **kwargs)",
  "partition": "(fn=None, *, mesh=None, in_specs=None, out_specs=None, static_argnums=(), "
  "static_argnames=(), donate_argnums=(), donate_argnames=())",
  "profile": "(fn, *args, chip='tpu-v5e', **kwargs)",
  "tune": "(fn, candidates, *args, chip='tpu-v5e')",
  "device_put": "(x, sharding)",
  "make_array_from_callback": "(shape, sharding, callback)",
  "make_array_from_single_device_arrays": (
    "(shape, sharding, arrays, *, dtype=None, check_replicas=False)"
  ),
}


def _signature(function):
  parameters = inspect.signature(function).parameters.values()
  return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


class PublicInterfaceTest(parameterized.TestCase):
  def test_names(self):
    self.assertCountEqual(smalti.__all__, [*_FUNCTIONS, "UnevenArray", "UnsupportedError"])

  @parameterized.parameters(_FUNCTIONS.items())
  def test_signature(self, name, signature):
    self.assertEqual(_signature(getattr(smalti, name)), signature)

  def test_types(self):
    self.assertTrue(issubclass(smalti.UnsupportedError, NotImplementedError))
    members = "shape ndim dtype sharding addressable_shards block_until_ready __array__"
    self.assertContainsSubset(members.split(), dir(smalti.UnevenArray))

  def test_partitioned_function(self):
    f = smalti.partition(jnp.sin, mesh=jax.make_mesh((1,), ("x",)), in_specs=jax.P("x"))
    self.assertContainsSubset(["__call__", "plan", "lower"], dir(f))

  def test_report(self):
    x, misaligned = jnp.ones((24, 128)), pl.BlockSpec((3, 128), lambda i: (i, 0))
    call = pl.pallas_call(
      lambda x, o: o.set(x[...]), x, grid=(8,), in_specs=[misaligned], out_specs=misaligned
    )
    report = smalti.check(call, x)
    self.assertContainsSubset("ok diagnostics kernels to_json to_html".split(), dir(report))
    fields = "severity code message file line hint".split()
    self.assertContainsSubset(fields, dir(report.diagnostics[0]))
    self.assertContainsSubset(["name", "memory_bytes"], dir(report.kernels[0]))

  def test_chips_and_commands(self):
    names = "tpu-v4 tpu-v5e tpu-v5p tpu-v6e tpu-7x h100 b200".split()
    self.assertContainsSubset(names, chips.CHIPS)
    self.assertContainsSubset("run check explain profile bench info".split(), main.COMMANDS)


if __name__ == "__main__":
  absltest.main()
