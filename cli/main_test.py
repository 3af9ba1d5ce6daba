"""The command line, as a user runs it."""

import contextlib
import io
import json
import os
import pty
import subprocess
import sys

from absl.testing import absltest, parameterized

from smalti.cli import main

SCRIPT = """\
import os, sys
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl

def double(x_ref, o_ref):
  o_ref[...] = x_ref[...] * 2

x = jnp.ones((24, 128))
for rows in sys.argv[1].split(","):
  spec = pl.BlockSpec((int(rows), 128), lambda i: (i, 0))
  y = pl.pallas_call(double, x, grid=(24 // int(rows),), in_specs=[spec], out_specs=spec)(x)
print(y.sum(), jax.devices()[-1].device_kind, jax.device_count(), sys.argv[2:], __name__)
sys.exit(int(os.environ.get("STATUS", 0)))
"""

CALLS = """\
import jax, jax.numpy as jnp, smalti
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

def square(n, x):
  def kernel(n_ref, x_ref, o_ref):
    o_ref[...] = jax.lax.fori_loop(0, n_ref[0], lambda _, x: x @ x, x_ref[...])
  specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
  return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), in_specs=specs)(n, x)

smalti.enable("tpu-v6e")
x = jax.lax.scan(lambda x, n: (square(n[None], x), None), jnp.eye(128), jnp.arange(1, 4))[0]
print(square(10 * x[0, :1].astype(int), x))
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
spread = jax.shard_map(square, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("x"), check_vma=False)
jax.jit(spread)(jnp.array([7]), x)
jax.eval_shape(lambda x: square(jnp.array([1]), x), jax.ShapeDtypeStruct((4096, 4096), "float32"))
"""


class CommandTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = self.create_tempdir()
    self.folder.create_file("job.py", SCRIPT)

  def smalti(self, *words, stdout=subprocess.PIPE, **variables):
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    env = {**os.environ, "PYTHONPATH": paths, "SMALTI_LIBTPU": "0", "NO_COLOR": "", **variables}
    return subprocess.run(
      [sys.executable, "-m", "smalti.cli.main", *words],
      cwd=self.folder.full_path,
      env=env,
      stdout=stdout,
      stderr=subprocess.PIPE,
      text=True,
    )

  def test_run_passes_arguments_and_status(self):
    words = "run", "--chip", "v6e", "--devices", "3", "-m", "job", "8", "--chip", "-h"
    done = self.smalti(*words, STATUS="5")
    self.assertEqual(done.stdout, "6144.0 TPU v6 lite 3 ['--chip', '-h'] __main__\n", done.stderr)
    self.assertEqual(done.returncode, 5)

  def test_check_covers_every_kernel_and_keeps_json_clean(self):
    done = self.smalti("check", "--json", "job.py", "8,3,8", "-m", "x")
    report = json.loads(done.stdout)
    self.assertLen(report["kernels"], 2)
    self.assertEqual({(d["code"], d["line"]) for d in report["diagnostics"]}, {("block-shape", 10)})
    self.assertIn("6144.0 TPU v5 lite 1 ['-m', 'x']", done.stderr)
    self.assertEqual(done.returncode, 1)

  def test_check_of_a_script_that_fails_is_no_success(self):
    done = self.smalti("check", "job.py", "8,many")
    self.assertEndsWith(done.stdout, "1 kernel on tpu-v5e: ok\n")
    self.assertNotIn("\x1b", done.stdout)
    self.assertRegex(done.stderr, r'Traceback .*\n  File "job.py", line 10')
    self.assertEqual(done.returncode, 3)

  def test_explain_writes_a_page(self):
    done = self.smalti("explain", "--chip", "tpu-v4", "-o", "report.html", "job.py", "8")
    self.assertEqual(done.returncode, 0, done.stderr)
    with open(os.path.join(self.folder, "report.html"), encoding="utf-8") as page:
      self.assertRegex(page.read(), r"(?s)^<!doctype html>.*1 kernel on tpu-v4: ok.*<svg")

  def test_profile_times_each_call_with_its_own_scalars(self):
    self.folder.create_file("calls.py", CALLS)
    done = self.smalti("profile", "--json", "--devices", "2", "calls.py")
    self.assertEqual(done.returncode, 0, done.stderr)
    profile = json.loads(done.stdout)
    self.assertEqual(profile["chip"], "tpu-v6e")
    counts = [(kernel["calls"], kernel["flops"] // (2 * 128**3)) for kernel in profile["kernels"]]
    self.assertEqual(counts, [(4, 1 + 2 + 3 + 10), (1, 7), (1, 32**3)])

  def test_profile_without_a_kernel_is_no_success(self):
    self.folder.create_file("empty.py")
    done = self.smalti("profile", "empty.py")
    self.assertIn("No Pallas kernel", done.stderr)
    self.assertEqual(done.returncode, 1)

  def test_explain_has_colour_on_a_terminal(self):
    ours, theirs = pty.openpty()
    self.addCleanup(os.close, ours)
    self.addCleanup(os.close, theirs)
    done = self.smalti("explain", "job.py", "8", stdout=theirs, TERM="xterm")
    self.assertEqual(done.returncode, 0, done.stderr)
    shown = os.read(ours, 1 << 16).decode()
    self.assertIn("\x1b[1mgrid axis 0\x1b[0m (3 steps): parallel", shown)
    self.assertIn("layout (sublane8, lane128)", shown)

  def test_info(self):
    with contextlib.redirect_stdout(io.StringIO()) as out:
      self.assertEqual(main.main(["info"]), 0)
    self.assertRegex(out.getvalue(), r"(?s)jax +0\.\d+.*-bit vectors.*tpu-v5e.*128 MiB VMEM.*b200")

  @parameterized.parameters(
    ([], "COMMAND"),
    (["run"], "name a script"),
    (["run", "absent.py"], "no script 'absent.py'"),
    (["check", "-m", "absent"], "no module named 'absent'"),
    (["check", "--chip", "tpu-v5ee", "job.py"], "Did you mean 'tpu-v5e'"),
    (["check", "--chip", "host", "job.py"], "needs a chip"),
    (["profile", "--chip", "host", "job.py"], "needs a chip"),
    (["explain", "-o", "absent/page.html", "job.py"], "cannot write"),
    (["explain", "-o", "job.py/page.html", "job.py"], "cannot write"),
    (["run", "-m", "..job"], "no module named '..job'"),
    (["run", "--devices", "0", "job.py"], "not a positive integer"),
  )
  def test_wrong_command_line(self, words, complaint):
    done = self.smalti(*words)
    self.assertIn(complaint, done.stderr)
    self.assertEqual(done.returncode, 2)

  @parameterized.parameters(*main.COMMANDS)
  def test_help(self, command):
    with contextlib.redirect_stdout(io.StringIO()) as out, self.assertRaises(SystemExit) as stop:
      main.main([command, "--help"])
    self.assertEqual(stop.exception.code, 0)
    self.assertStartsWith(out.getvalue(), f"usage: smalti {command}")


if __name__ == "__main__":
  absltest.main()
