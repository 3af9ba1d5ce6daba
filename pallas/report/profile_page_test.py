"""The page and the trace of a profile."""

import dataclasses
import html.parser
import itertools
import json
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest
from jax.experimental import pallas as pl

import smalti
from smalti.pallas.report import profile_report as report
from smalti.pallas.report.diagnostics import Place

_TEXT = """</code></title><img src=x onerror="a('&')">"""
_PLACE = Place(f"/{_TEXT.replace('/', '')}.py", 3)


class _Page(html.parser.HTMLParser):
  def __init__(self, page):
    super().__init__()
    self.elements, self.text, self.open = [], "", []
    self.feed(page)

  def handle_starttag(self, tag, attributes):
    self.elements.append((tag, dict(attributes)))
    self.open += [tag] * (tag != "meta")

  def handle_endtag(self, tag):
    assert self.open.pop() == tag

  def handle_data(self, data):
    self.text += data * ("style" not in self.open)

  def all(self, name):
    return [attributes for tag, attributes in self.elements if tag == name]


def _kernel(name="k", seconds=1e-5, flops=10**8, hbm_bytes=10**6, events=()):
  lines, losses = (
    [report.Line(_PLACE, seconds, name)],
    [report.Loss("wait", 1e-6, _PLACE, name, name)],
  )
  traffic = [report.Traffic(name, False, hbm_bytes, 2)]
  return report.Kernel(
    name, _PLACE, 1, seconds, flops, hbm_bytes, {name: 0.5}, lines, losses, events, name, traffic
  )


def _profile(*kernels, outside=(), assumptions=()):
  return report.Profile("chip", kernels, outside, assumptions, report.Peaks(1e14, 1e12), None)


def _copy(start, seconds, name="fetch"):
  return report.Event("dma", "copy", name, start, seconds, _PLACE)


def _squares():
  def square(x_ref, o_ref):
    o_ref[...] = jnp.where(x_ref[...] < 0, 0, x_ref[...] @ x_ref[...])

  x, spec = (
    jax.ShapeDtypeStruct((4096, 256), jnp.float32),
    pl.BlockSpec((256, 256), lambda i: (i, 0)),
  )
  call = pl.pallas_call(square, x, grid=(16,), in_specs=[spec], out_specs=spec)
  return smalti.profile(lambda x: call(x) + 1, x, chip="tpu-v5e")


class PageTest(absltest.TestCase):
  def test_says_what_costs_most_then_draws_then_lists_the_source(self):
    profile = _squares()
    page = _Page(profile.to_html())
    order = "What costs most", "Roofline", "Copies against compute", "Time by source line"
    self.assertContainsInOrder([*order, "jnp.where(x_ref[...] < 0"], page.text)
    self.assertContainsSubset({"is-copy", "is-compute"}, {r["class"] for r in page.all("rect")})
    self.assertEmpty(page.open)
    self.assertIn(profile._repr_html_(), profile.to_html())
    self.assertNotIn("<html", profile._repr_html_())

  def test_loads_nothing_and_keeps_names_as_text(self):
    outside = [report.Operation(_TEXT, _PLACE, 1e-6, 10, 10)]
    event = report.Event(_TEXT, "copy", _TEXT, 0, 1e-6, _PLACE)
    profile = _profile(_kernel(_TEXT, events=[event]), outside=outside, assumptions=[_TEXT])
    page = _Page(profile.to_html())
    self.assertNoCommonElements({"img", "script", "link"}, {tag for tag, _ in page.elements})
    self.assertNoCommonElements(
      {"src", "href", "onerror"}, {k for _, a in page.elements for k in a}
    )
    self.assertNotRegex(profile.to_html(), r"url\(|@import|https?:")
    self.assertGreater(page.text.count(_TEXT), 10)
    self.assertIn(_TEXT, [event["name"] for event in json.loads(profile.to_trace())["traceEvents"]])

  def test_a_kernel_at_both_peaks_lies_on_the_ridge(self):
    page = _Page(_profile(_kernel(seconds=1, flops=10**14, hbm_bytes=10**12)).to_html())
    (dot,), (slope, _) = page.all("circle"), [x for x in page.all("line") if x["class"] == "roof"]
    self.assertEqual((dot["cx"], dot["cy"]), (slope["x2"], slope["y2"]))

  def test_equal_kernels_do_not_hide_each_other(self):
    self.assertLen(
      {x["cx"] for x in _Page(_profile(_kernel(), _kernel()).to_html()).all("circle")}, 2
    )

  def test_the_longest_comes_first(self):
    page = _Page(_profile(_kernel("short", 1e-5), _kernel("long", 1e-3)).to_html())
    self.assertLess(page.text.index("long"), page.text.index("short"))

  def test_a_long_timeline_is_cut_to_what_can_be_read(self):
    events = [_copy(i * 1e-6, 1e-6) for i in range(4000)]
    self.assertBetween(len(_Page(_profile(_kernel(events=events)).to_html()).all("rect")), 10, 50)

  def test_with_nothing_to_draw(self):
    empty = _kernel(flops=0, hbm_bytes=0, events=[_copy(0, 0)])
    for profile in _profile(), _profile(empty), _profile(dataclasses.replace(empty, timeline=[])):
      self.assertIsNone(re.search(r"\b(nan|inf)\b", profile.to_html()))
      self.assertIn("traceEvents", json.loads(profile.to_trace()))


class TraceTest(absltest.TestCase):
  def slices(self, profile):
    return [event for event in json.loads(profile.to_trace())["traceEvents"] if event["ph"] == "X"]

  def test_copies_in_flight_together_get_a_row_each(self):
    events = [_copy(0, 2e-6, "a"), _copy(1e-6, 2e-6, "b"), _copy(2e-6, 1e-6, "c")]
    call, a, c, b = self.slices(_profile(_kernel(events=events)))
    self.assertEqual(
      [(x["ts"], x["dur"]) for x in (call, a, b, c)], [(0, 10), (0, 2), (1, 2), (2, 1)]
    )
    self.assertEqual(a["tid"], c["tid"])
    self.assertNotEqual(a["tid"], b["tid"])

  def test_has_every_event_and_none_overlap_in_a_row(self):
    profile = _squares()
    slices = self.slices(profile)
    self.assertLen(slices, len(profile.kernels[0].timeline) + 1)
    self.assertLen([x for x in slices if x["name"].startswith("fetch")], 16)
    for first, second in itertools.pairwise(slices):
      if first["tid"] == second["tid"]:
        self.assertLessEqual(first["ts"] + first["dur"], second["ts"] + 1e-9)


if __name__ == "__main__":
  absltest.main()
