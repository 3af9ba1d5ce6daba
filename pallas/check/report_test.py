"""What a report explains, and its three forms."""

import html.parser
import json
import pathlib

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.check import check_test_util as util
from smalti.pallas.check.check_test_util import S, f32
from smalti.pallas.report import check_text

HOSTILE = '<script>alert("&")</script>'


def matmul(x_ref, y_ref, o_ref):
  x = x_ref[:, pl.ds(pl.program_id(1), 128)]  # <img src=x onerror="é">
  o_ref[...] += jnp.dot(x, y_ref[...], preferred_element_type=jnp.float32)
  o_ref[:, :32] = o_ref[:, 32:64].T


def report(name="matmul"):
  call = pl.pallas_call(
    matmul,
    f32(64, 64),
    grid=(2, 3),
    in_specs=[
      pl.BlockSpec((32, 256), lambda i, k: (i, k)),
      pl.BlockSpec((128, 64), lambda i, k: (2 - k, 0)),
    ],
    out_specs=pl.BlockSpec((32, 64), lambda i, k: (i, 0)),
    compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
    name=name,
  )
  return smalti.check(call, S((64, 700), jnp.bfloat16), S((384, 64), jnp.bfloat16))


class Page(html.parser.HTMLParser):
  def __init__(self, source):
    super().__init__()
    self.tags, self.attributes, self.text = [], set(), ""
    self.feed(source)

  def handle_starttag(self, tag, attrs):
    self.tags.append(tag)
    self.attributes.update(name for name, _ in attrs)

  def handle_data(self, data):
    self.text += data


class ReportTest(util.TestCase):
  def test_diagnostic_marks_the_expression(self):
    lines = str(report()).splitlines()
    i = max(i for i, line in enumerate(lines) if "^^^" in line)
    marked = "".join(c for c, mark in zip(lines[i - 1], lines[i]) if mark == "^")
    self.assertEqual(marked, "x_ref[:, pl.ds(pl.program_id(1), 128)]")
    line = matmul.__code__.co_firstlineno + 1
    self.assertStartsWith(lines[i - 2], f"{__file__}:{line}: error[slice-alignment]: ")
    self.assertStartsWith(lines[i + 1], "  rule: ")
    self.assertStartsWith(lines[i + 2], "  hint: ")

  def test_lines(self):
    (kernel,) = json.loads(report().to_json())["kernels"]
    load, dot, transpose = kernel["lines"]
    expected = {"type": "bf16[32,128]", "layout": "(sublane8 slot2, lane128)", "registers": 2}
    self.assertEqual(load["values"], [{**expected, "wasted": 0}])
    found = {value["type"]: (value["registers"], value["wasted"]) for value in dot["values"]}
    self.assertEqual(found, {"bf16[128,64]": (8, 0.5), "f32[32,64]": (4, 0.5)})
    self.assertEqual(load["relayouts"] + dot["relayouts"], [])
    self.assertEqual({move["kind"] for move in transpose["relayouts"]}, {"lanes"})

  def test_grid(self):
    (kernel,) = json.loads(report().to_json())["kernels"]
    self.assertEqual([axis["parallel"] for axis in kernel["grid"]], [True, False])
    self.assertIn("`o_ref`", kernel["grid"][1]["reason"])
    boxes = {block["name"]: block["boxes"][-1] for block in kernel["blocks"]}
    self.assertEqual(kernel["steps"][-1], [1, 2])
    self.assertEqual(
      boxes,
      {"x_ref": [[32, 64], [512, 700]], "y_ref": [[0, 128], [0, 64]], "o_ref": [[32, 64], [0, 64]]},
    )
    self.assertIn("in order, though declared parallel", check_text.render(report(), explain=True))

  def test_blocks_that_the_data_chooses(self):
    spec = pltpu.PrefetchScalarGridSpec(
      num_scalar_prefetch=1,
      grid=(1000,),
      in_specs=[pl.BlockSpec((8, 128), lambda i, table: (table[i], 0))],
      out_specs=pl.BlockSpec((8, 128), lambda i, table: (i, 0)),
    )
    call = pl.pallas_call(lambda _, *refs: util.copy_kernel(*refs), f32(8000, 128), grid_spec=spec)
    found = smalti.check(call, S((1000,), jnp.int32), f32(64, 128))
    chosen, plain = found.kernels[0].explain().blocks
    self.assertIsNone(chosen.boxes)
    self.assertEqual(plain.boxes, tuple(((8 * i, 8 * i + 8), (0, 128)) for i in range(64)))
    self.assertIn("depend on data", found.to_html())

  def test_reshape_that_no_layout_follows_is_left_unexplained(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...].reshape(17, 12)

    found = smalti.check(pl.pallas_call(kernel, f32(17, 12)), f32(12, 17))
    gap = json.loads(found.to_json())["kernels"][0]["unexplained"]
    self.assertRegex(gap, f"no layouts that suit .*:{kernel.__code__.co_firstlineno + 1}.*reshape")

  def test_page_of_an_empty_array(self):
    x = f32(0, 128)
    found = smalti.check(pl.pallas_call(util.copy_kernel, x, grid=(2,)), x)
    self.assertIn("no step touches it", found.to_html())

  def test_json_agrees_with_the_attributes(self):
    found = report()
    parsed = json.loads(found.to_json())
    self.assertEqual((parsed["ok"], parsed["chip"]), (False, "tpu-v5e"))
    for name in "severity", "code", "message", "file", "line", "hint":
      self.assertEqual(parsed["diagnostics"][0][name], getattr(found.diagnostics[0], name))
    items = parsed["kernels"][0]["memory"]["vmem"]["buffers"]
    self.assertEqual(sum(item["bytes"] for item in items), found.kernels[0].memory_bytes["vmem"])

  def test_page_is_self_contained_and_names_stay_text(self):
    found = report(HOSTILE)
    for source in found.to_html(), found._repr_html_():
      page = Page(source)
      self.assertNoCommonElements(page.tags, ["script", "img", "link", "iframe"])
      self.assertNoCommonElements(page.attributes, ["src", "href", "onerror"])
      self.assertNotIn("url(", source)
      self.assertIn(HOSTILE, page.text)
      self.assertIn(
        pathlib.Path(__file__).read_text().splitlines()[found.diagnostics[0].line - 1], page.text
      )
      self.assertGreaterEqual(page.tags.count("svg"), 3 + 2)  # The operands, and some layouts.

  def test_colour_is_only_ours(self):
    found = report("\x1b[2Jname")
    self.assertNotIn("\x1b", str(found))
    self.assertIn("\x1b[1;31merror[slice-alignment]", check_text.render(found, colour=True))


class HelperTest(util.TestCase):
  @parameterized.parameters(False, True)
  def test_calls_of_one_helper_are_told_apart(self, is_jitted):
    def helper(x):
      return jnp.exp(x)

    def kernel(x_ref, o_ref):
      once = jax.jit(helper) if is_jitted else helper
      small = once(x_ref[:8])
      large = once(x_ref[...])
      again = once(small)
      o_ref[...] = large + again[:1]

    x = util.f32(32, 128)
    report = smalti.check(util.blocked(x, x.shape, kernel), x)
    lines = report.kernels[0].explain().lines
    found = [
      ([at.source.split()[0] for at in line.callers], line.values[0].registers)
      for line in lines
      if "exp" in line.place.source
    ]
    self.assertEqual(found, [(["small"], 1), (["large"], 4), (["again"], 1)])
    self.assertEqual(sum(bool(line.callers) for line in lines), 3)
    self.assertEqual(report.to_html().count("called from line"), 3)


if __name__ == "__main__":
  absltest.main()
