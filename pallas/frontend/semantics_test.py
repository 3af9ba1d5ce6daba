"""Tests what each kind of call behaves as."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from smalti.pallas import chips
from smalti.pallas.compat.backends import Backend
from smalti.pallas.frontend.semantics import Semantics, Target

_TPU, _GPU = chips.lookup("tpu-v5e"), chips.lookup("h100")


def _params(**options):
  x = jax.ShapeDtypeStruct((8, 128), jnp.float32)
  return jax.make_jaxpr(pl.pallas_call(lambda o_ref: None, x, **options))().eqns[0].params


class _OwnParams(pltpu.CompilerParams):
  pass


class SemanticsTest(parameterized.TestCase):
  @parameterized.parameters(
    ({}, None, Target.CPU, None),
    ({}, _TPU, Target.MOSAIC_TPU, Backend.MOSAIC_TPU),
    ({}, _GPU, Target.TRITON, Backend.TRITON),
    ({"compiler_params": plgpu.CompilerParams()}, _GPU, Target.MOSAIC_GPU, Backend.MOSAIC_GPU),
    ({"compiler_params": plgpu.CompilerParams()}, None, Target.CPU, Backend.MOSAIC_GPU),
    ({"compiler_params": _OwnParams()}, None, Target.CPU, Backend.MOSAIC_TPU),
    ({"interpret": True}, None, Target.HLO_INTERPRETER, None),
    ({"interpret": True}, _TPU, Target.HLO_INTERPRETER, Backend.MOSAIC_TPU),
    ({"interpret": pltpu.InterpretParams()}, _GPU, Target.TPU_INTERPRETER, Backend.MOSAIC_TPU),
  )
  def test_of_call(self, options, chip, target, backend):
    found = Semantics.of_call(_params(**options), chip)
    self.assertEqual((found.target, found.backend, found.chip), (target, backend, chip))

  def test_only_an_interpreter_keeps_its_parameters(self):
    asked = pltpu.InterpretParams(detect_races=True)
    params = _params(interpret=asked)
    self.assertIs(Semantics.of_call(params, _TPU).interpreter_params, asked)
    self.assertEqual(
      Semantics.of_chip(params, _TPU), Semantics(Target.MOSAIC_TPU, Backend.MOSAIC_TPU, _TPU)
    )


if __name__ == "__main__":
  absltest.main()
