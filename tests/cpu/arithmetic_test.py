"""Compares the code of each elementwise op, on every dtype, with `jax.lax` on the CPU."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from smalti.mosaic.cpu.llvm import target as targets
from smalti.mosaic.cpu.llvm import transcendentals
from smalti.mosaic.ir import dtypes
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.cpu import op_runner

_LAX = {
  "and": lax.bitwise_and,
  "or": lax.bitwise_or,
  "xor": lax.bitwise_xor,
  "not": lax.bitwise_not,
  "shl": lax.shift_left,
  "shr_logical": lax.shift_right_logical,
  "shr_arith": lax.shift_right_arithmetic,
  "fma": releases.function("lax.fmuladd"),  # Unlike lax.fma, it takes narrow floats.
  "lgamma": lambda x: lax.lgamma(x if x.itemsize > 1 else x.astype(np.float32)).astype(x.dtype),
  "popcount": lax.population_count,
  "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
  "round_away": lax.round,
  "add": lambda a, b: a | b if a.dtype == bool else lax.add(a, b),
  "mul": lambda a, b: a & b if a.dtype == bool else lax.mul(a, b),
  "abs": lambda x: x if x.dtype.name.startswith("u") else lax.abs(x),
}
_APPROXIMATE = {*transcendentals.FUNCTIONS, "lgamma", "logistic", "rsqrt"}
_XLA_FAULTS = {
  ("mulhi", "uint4"): lambda a, b: a * b // 16,
  ("mulhi", "int4"): lambda a, b: a * b // 16,
  ("mulhi", "uint2"): lambda a, b: a * b // 4,
  ("mulhi", "int2"): lambda a, b: a * b // 4,
  ("abs", "int4"): lambda x: np.where(x == -8, x, np.abs(x)),
  ("abs", "int2"): lambda x: np.where(x == -2, x, np.abs(x)),
  ("sqrt", "float8_e3m4"): np.sqrt,
}
_HOST = targets.host()
_DTYPES = [(name, dtype) for name, dtype in dtypes.ALL.items()]


def _variants(dtype):
  """Targets and lane counts. The types that have code of their own also run as scalars."""
  yield _HOST, _HOST.vector_bytes // 4
  if dtype.name in ("bool", "int4", "int32", "uint64", "float16", "float32", "float8_e4m3fn"):
    yield _HOST, 0
    yield _HOST.without("sse3"), 2


def _special_values(dtype):
  if not dtype.is_float:
    low, high = dtype.limits
    values = [0, 1, 2, 3, 7, -1, -2, -7, low, low + 1, high, high - 1, high // 2 + 1]
    values += [dtype.bits - 1, dtype.bits, dtype.bits + 1, 2**24 + 1, 2**30 + 2**22 + 1]
    return np.array([v for v in values if low <= v <= high], dtype.numpy)
  info = ml_dtypes.finfo(dtype.numpy)
  values = [0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 255.5, 65520, np.inf, np.nan]
  values += [2.0**n for n in (23, 24, 31, 32, 63, 64)] + [info.max, info.tiny, 1 - info.epsneg]
  values = np.array(values, np.float64)
  return np.concatenate([values, -values]).astype(dtype.numpy)


def _values(dtype, count):
  """All values of a type that has no more than `count`; else special and random ones."""
  unsigned = f"u{dtype.itemsize}"
  if 2**dtype.bits <= count:
    return np.arange(2**dtype.bits).astype(unsigned).view(dtype.numpy)
  rng = np.random.default_rng(0)
  codes = rng.integers(0, 2**dtype.bits, count // 3, unsigned)
  if dtype.is_float:
    moderate = rng.standard_normal(count // 3) * 2.0 ** rng.integers(-12, 12, count // 3)
    # A short mantissa is often a tie when it is rounded further.
    others = [moderate, moderate.astype(np.float32).view("u4").__and__(0xFFFFF000).view("f4")]
  else:
    others = [
      codes.view(dtype.numpy) >> rng.integers(0, dtype.bits, len(codes)).astype(dtype.numpy)
    ]
  parts = [_special_values(dtype), codes.view(dtype.numpy), *others]
  return np.concatenate([part.astype(dtype.numpy) for part in parts])


def _operands(dtype):
  """The operands for each arity."""
  few = _values(dtype, 256)
  pairs = [np.repeat(few, len(few)), np.tile(few, len(few))]
  return {
    1: [_values(dtype, 2**16)],
    2: pairs,
    3: [*pairs, np.random.default_rng(0).permutation(pairs[0])],
  }


def _lax(op, *operands):
  if op.name == "convert":
    return lax.convert_element_type(*operands, _stand_in(op.result))
  if op.name == "bitcast":
    return lax.bitcast_convert_type(*operands, op.result.numpy)
  return (_LAX.get(op.name) or getattr(lax, op.name))(*operands)


def _stand_in(dtype):
  """XLA lacks 6-bit floats on the CPU, so it computes in f32 and ml_dtypes does the rounding."""
  return np.float32 if dtype.bits == 6 else dtype.numpy


def _expected(dtype, ops, operands):
  results = jax.jit(
    lambda operands: [_lax(op, *operands[len(op.operands)]) for op in ops],
    compiler_options={"xla_backend_optimization_level": 0},
  )(jax.tree.map(lambda x: x.astype(_stand_in(dtype)), operands))
  # Without a NaN of their own, the 6-bit floats get -0, as the 4-bit one does from XLA.
  return [
    np.where(np.isnan(x), -0.0, x).astype(op.result.numpy) if op.result.bits == 6 else x
    for op, x in zip(ops, map(np.asarray, results))
  ]


def _flushed(x, dtype):
  """As f64, with zero for what the processor reads as zero."""
  x = x.astype(np.float64)
  tiny = np.finfo(np.float64 if dtype is dtypes.F64 else np.float32).tiny
  return np.where(np.abs(x) < tiny, np.copysign(0, x), x)


def _agrees(op, actual, expected):
  if not op.result.is_float:
    return actual == expected.astype(actual.dtype)
  actual, expected = _flushed(actual, op.result), _flushed(expected, op.result)
  same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
  same |= np.isnan(actual) & np.isnan(expected)
  if op.name in _APPROXIMATE:
    # The slack is mostly for XLA's own error. transcendentals_test.py holds ours to its bounds.
    info = ml_dtypes.finfo(op.result.numpy)
    ulp = np.maximum(float(info.eps) * np.abs(expected), float(info.smallest_subnormal))
    close = np.abs(actual - expected) <= ulp * (1 if op.result.bits < 32 else 8) + 2.0**-126
    same |= close & np.isfinite(expected) & (actual != expected)
  return same


def _defined_by_xla(op, operands):
  """The elements on which XLA is a guide. docs/numerics.md lists the faults that are left out."""
  dtype, keep = op.operands[0], np.ones(len(operands[0]), bool)
  if op.name == "popcount" and dtype.name == "int4" and lax.population_count(jnp.int4(-8)) != 1:
    keep &= operands[0].astype(int) >= 0  # An older XLA counts the bits of a whole byte.
  if not dtype.is_float:
    return keep
  for x in operands:
    x = x.astype(np.float64)
    if op.name == "convert" and op.result.name in ("bool", "float8_e8m0fnu"):
      keep &= ~(np.abs(x) < 2.0**-126) | (x == 0)  # Releases of XLA disagree on these.
    if op.name in _APPROXIMATE or dtype.name == "float8_e8m0fnu":
      keep &= ~((_flushed(x, dtype) == 0) & (x != 0))
    if op.name == "pow" and dtype is dtypes.BF16:  # It tells quiet from signalling NaN.
      keep &= ~np.isnan(x)
    if dtype.name == "float4_e2m1fn" and op.result.is_integer and op.name == "convert":
      keep &= np.abs(x) != 6
  return keep


class ArithmeticTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(jax.enable_x64(True))
    self.enter_context(np.errstate(all="ignore"))

  def compare(self, dtype, ops):
    operands = _operands(dtype)
    if dtype.bits == 6:  # These two cannot be done in f32.
      ops = [op for op in ops if op.name not in ("bitcast", "logistic")]
    results = _expected(dtype, ops, operands)
    faults = []
    for target, lanes in _variants(dtype):
      run = op_runner.Runner(ops, target, lanes)
      for op, expected in zip(ops, results):
        inputs = operands[len(op.operands)]
        actual = run(op, *inputs)
        wrong = np.flatnonzero(~_agrees(op, actual, expected) & _defined_by_xla(op, inputs))
        if len(wrong):
          sample = wrong[:: max(1, len(wrong) // 3)][:4]
          faults.append(
            f"{op}, {lanes} lanes, {len(wrong)} wrong: {[x[sample].tolist() for x in inputs]} "
            f"gave {actual[sample].tolist()}, not {expected[sample].tolist()}"
          )
    if faults:
      self.fail("\n".join(faults))

  @parameterized.named_parameters(_DTYPES)
  def test_ops(self, dtype):
    ops = op_runner.ops_on(dtype)
    self.compare(dtype, [op for op in ops if (op.name, dtype.name) not in _XLA_FAULTS])

  def test_ops_that_xla_gets_wrong(self):
    for name, dtype in ((name, dtypes.ALL[dtype]) for name, dtype in _XLA_FAULTS):
      (op,) = (op for op in op_runner.ops_on(dtype) if op.name == name)
      inputs = _operands(dtype)[len(op.operands)]
      expected = _XLA_FAULTS[name, dtype.name](*(x.astype(np.float64) for x in inputs))
      actual = op_runner.Runner([op], _HOST, 4)(op, *inputs)
      self.assertTrue(_agrees(op, actual, expected.astype(dtype.numpy)).all(), op)

  @parameterized.named_parameters(_DTYPES)
  def test_conversions(self, dtype):
    # A conversion between other types is made of the halves that these ones show.
    pivots = {dtypes.BOOL, dtypes.I8, dtypes.I32, dtypes.U64, dtypes.F32, dtypes.F64}
    ops = op_runner.conversions_of(dtype)
    self.compare(dtype, [op for op in ops if op.name == "bitcast" or pivots & {dtype, op.result}])


if __name__ == "__main__":
  absltest.main()
