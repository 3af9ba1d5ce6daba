"""What the hot loops hold on each target, and that code for other processors is right."""

import dataclasses
import pathlib
import re
import shutil
import subprocess
import tempfile
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import smalti
from smalti.cli.bench import catalog, workload
from smalti.mosaic.cpu.llvm import compile, dot_products, target
from smalti.tests.cpu.cross_compilation import cross_compile
from smalti.tests.kernels import assert_same, in_kernel, sample

_AVX_VNNI = dataclasses.replace(target.AVX2, features=target.AVX2.features + ",+avxvnni")
_DOTPROD = dataclasses.replace(target.NEON, features=target.NEON.features + ",+dotprod")


def _innermost_loops(assembly):
  """The instructions of each basic block that branches back to its own start."""
  blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t(?:j|b\.|cb)\w+\t.*\1\n", assembly, re.M)
  return [[line.strip() for line in body.splitlines()] for _, body in blocks]


def _count(pattern, loop):
  return sum(bool(re.match(pattern, line)) for line in loop)


def _dot(dtype):
  total = jnp.int32 if jnp.issubdtype(dtype, jnp.integer) else jnp.float32
  return lambda a, b: jnp.dot(a, b, preferred_element_type=total)


class HotLoopsTest(parameterized.TestCase):
  def loops(self, function, args, machine):
    text, _ = cross_compile(function, args, machine)
    return _innermost_loops(compile.to_assembly(text, machine))

  @parameterized.named_parameters(
    ("f32_avx2", "float32", target.AVX2, r"vfmadd\d+ps.*ymm", 12),
    ("f32_avx512", "float32", target.AVX512, r"vfmadd\d+ps.*zmm", 24),
    ("f32_neon", "float32", target.NEON, r"fmla\t.*\.4s", 24),
    ("bf16_avx2", "bfloat16", target.AVX2, r"vfmadd\d+ps.*ymm", 12),
    ("bf16_avx512", "bfloat16", target.AVX512, r"vdpbf16ps.*zmm", 24),
    ("int8_avx2", "int8", target.AVX2, r"vpmaddwd.*ymm", 8),
    ("int8_avx_vnni", "int8", _AVX_VNNI, r"(\{vex\}\s+)?vpdpbusd.*ymm", 12),
    ("int8_avx512", "int8", target.AVX512, r"vpdpbusd.*zmm", 24),
    ("int8_neon", "int8", _DOTPROD, r"sdot\t.*\.4s", 24),
  )
  def test_dot_keeps_its_accumulators_in_registers(self, dtype, machine, multiply, accumulators):
    x = jax.ShapeDtypeStruct((192, 192), dtype)
    loops = self.loops(in_kernel(_dot(dtype)), (x, x), machine)
    hottest = max(loops, key=lambda loop: _count(multiply, loop))
    self.assertGreaterEqual(_count(multiply, hottest), accumulators)
    self.assertEmpty([line for line in hottest if re.search(r"\(%rsp\)|\[sp\b|^call|^bl\t", line)])

  @parameterized.named_parameters(
    ("avx2", target.AVX2, r"vfn?madd\d+ps.*ymm", r"v\w+ss\t(?!.*ymm)"),
    ("avx512", target.AVX512, r"vfn?madd\d+ps.*zmm", r"v\w+ss\t(?!.*zmm)"),
    ("neon", target.NEON, r"fml[as]\t.*\.4s", r"f\w+\ts\d"),
  )
  def test_exponential_is_inline_vector_code(self, machine, multiply, scalar):
    x = jax.ShapeDtypeStruct((64, 1024), jnp.float32)
    (loop,) = self.loops(in_kernel(lambda x: jnp.exp(x * 2)), (x,), machine)
    self.assertGreaterEqual(_count(multiply, loop), 5)
    self.assertEqual(_count(f"call|bl\t|{scalar}", loop), 0)


def _emulated(product, fn, lhs, rhs, total):
  """What the manuals say that each of the instructions does, in ordinary operations."""
  bits = product.lhs.bits
  for part in range(product.group):
    factors = []
    for word, dtype in (lhs, product.lhs), (rhs, product.rhs):
      top = fn.binary("shl", word, 32 - bits * (part + 1))
      if dtype.is_float:
        factors.append(fn.cast("bitcast", fn.binary("and", top, 0xFFFF0000), total.type))
      else:
        factors.append(fn.binary("ashr" if dtype.kind == "int" else "lshr", top, 32 - bits))
    prefix = "f" if product.total.is_float else ""
    total = fn.binary(f"{prefix}add", total, fn.binary(f"{prefix}mul", *factors))
  return total


class NarrowDotsTest(parameterized.TestCase):
  """Runs the packing for instructions that this machine may lack, with them emulated."""

  @parameterized.product(
    case=[
      (target.AVX512, "bfloat16", "dpbf16ps"),
      (target.AVX512, "int8", "vpdpbusd"),
      (target.AVX512, "uint8", "pmaddw"),
      (_DOTPROD, "int8", "sdot"),
    ],
    transposed=[False, True],
  )
  def test_matches_numpy(self, case, transposed):
    machine, dtype, instruction = case
    select, used = dot_products.select, set()

    def select_for_host(host, *types):
      product = select(machine, *types)
      return product and dataclasses.replace(product, lanes=host.vector_bytes // 4)

    def emit(product, *args):
      used.add(product.intrinsic)
      return _emulated(product, *args)

    rng = np.random.default_rng(0)
    a, b = (
      sample(shape, dtype) if dtype == "bfloat16" else rng.integers(256, size=shape).astype(dtype)
      for shape in ((53, 72), (72, 83))
    )
    dot = _dot(dtype)
    function = (lambda a, b: dot(a.T, b.T)) if transposed else dot
    args = (a.T, b.T) if transposed else (a, b)
    with (
      smalti.enabled(),
      mock.patch.dict("os.environ", SMALTI_CACHE_DIR="off"),
      mock.patch.object(dot_products, "select", select_for_host),
      mock.patch.object(dot_products.DotProduct, "emit", emit),
    ):
      assert_same(in_kernel(function, name=instruction)(*args), dot(a, b))
    self.assertRegex(" ".join(used), instruction)


_DRIVER = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
int32_t smalti_main(void*, void**, char*);
int64_t smalti_next_task(void* context, int64_t count) { static int64_t next; return next++; }
void smalti_share(void* context, void (*piece)(void*, int64_t, int64_t, char*), void* env,
                  int64_t count, char* frame, int64_t frame_bytes) {
  for (int64_t previous = -1; count--; previous = count) piece(env, count, previous, frame);
}
int32_t smalti_poll(void* context) { return 0; }
void smalti_fail(void* context, const char* format, const int64_t* values) { exit(2); }
/* Takes the arena's size and each buffer's; reads all but the last buffer, and writes that. */
int main(int count, char** sizes) {
  void* buffers[16];
  for (int i = 2; i < count; ++i) {
    buffers[i - 2] = malloc(atol(sizes[i]));
    if (i < count - 1 && fread(buffers[i - 2], atol(sizes[i]), 1, stdin) != 1) return 3;
  }
  if (smalti_main(0, buffers, calloc(atol(sizes[1]) + 1, 1))) return 1;
  return fwrite(buffers[count - 3], atol(sizes[count - 1]), 1, stdout) != 1;
}
"""
_CROSS_TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")


@unittest.skipUnless(all(map(shutil.which, _CROSS_TOOLS)), f"needs {' and '.join(_CROSS_TOOLS)}")
class AArch64Test(parameterized.TestCase):
  @parameterized.parameters("matmul_bf16", "matmul_int8", "flash_attention_causal")
  def test_runs_under_qemu(self, name):
    with smalti.enabled("tpu-v5e"):
      job = catalog.WORKLOADS[name].build(1)
      args = [x[:, :1] if x.ndim == 4 else x for x in job.args]  # One head is enough.
      text, kernel = cross_compile(job.kernel, args, _DOTPROD)
    want = np.asarray(job.plain(*args))
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    (folder / "kernel.o").write_bytes(compile.to_object(text, _DOTPROD))
    (folder / "driver.c").write_text(_DRIVER)
    subprocess.run([_CROSS_TOOLS[0], "-static", "driver.c", "kernel.o"], cwd=folder, check=True)
    sizes = [kernel.arena_bytes, *(x.nbytes for x in (*args, want))]
    output = subprocess.check_output(
      [_CROSS_TOOLS[1], "-cpu", "max", folder / "a.out", *map(str, sizes)],
      input=b"".join(np.asarray(x).tobytes() for x in args),
    )
    got = np.frombuffer(output, want.dtype).reshape(want.shape)
    self.assertLessEqual(workload.error(got, want), job.tolerance)


if __name__ == "__main__":
  absltest.main()
