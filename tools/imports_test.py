"""Holds every import to the BUILD files.

Bazel alone lets a module import whatever its dependencies happen to depend on.
"""

import ast
import functools
import graphlib
import os
import pathlib
import runpy

from absl.testing import absltest

ROOT = pathlib.Path(os.path.abspath(__file__)).parents[1]
COMPONENTS = "cli", "jaxlib_ext", "mosaic", "pallas", "xla_spmd"

_BUILDS = [
  path for name in (*COMPONENTS, "examples", "tests") for path in (ROOT / name).rglob("BUILD")
]
# By its path, since `tools` is no part of `smalti` outside Bazel.
TARGETS = runpy.run_path(str(ROOT / "tools/build_graph.py"))["read"](
  ROOT, ["", *(str(path.parent.relative_to(ROOT)) for path in _BUILDS)]
)
LIBRARIES = {
  label: target
  for label, target in TARGETS.items()
  if target.kind == "py_library"
  and target.package.startswith(COMPONENTS)
  and not label.endswith((":init", ":test_util"))
}
OWNERS = {
  module: target.label
  for target in TARGETS.values()
  for module in target.modules
  if target.package and target.kind != "py_binary" and not target.label.endswith(":init")
}


@functools.cache
def imports(module):
  """The line and dotted name of each thing that a file imports, in functions too."""
  found, tree = [], ast.parse((ROOT / module).read_text())
  # What only a type checker imports is no dependency.
  tree.body = [
    node for node in tree.body if getattr(getattr(node, "test", None), "id", "") != "TYPE_CHECKING"
  ]
  for node in ast.walk(tree):
    if isinstance(node, ast.Import):
      found += [(node.lineno, alias.name) for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
      found += [(node.lineno, f"{node.module}.{alias.name}") for alias in node.names]
  return found


def owner(name):
  """The target that provides a dotted name, or None if no component does."""
  top, *parts = name.split(".")
  while top == "smalti" and parts:
    for suffix in ".py", ".pyi", "/__init__.py":
      if label := OWNERS.get("/".join(parts) + suffix):
        return label
    parts.pop()
  return None


def reachable(label):
  found, todo = set(), [label]
  while todo:
    if (label := todo.pop()) in TARGETS and label not in found:
      found.add(label)
      todo += TARGETS[label].deps
  return found


def undeclared(target, allowed):
  for module in target.modules:
    for line, name in imports(module):
      if owner(name) not in (None, target.label, *allowed):
        yield f"{module}:{line} imports {name}, but {target.label} lacks {owner(name)}"


class ImportsTest(absltest.TestCase):
  def assertNone(self, faults):
    if faults := sorted(set(faults)):
      self.fail("\n" + "\n".join(faults))

  def test_a_library_imports_only_what_it_declares(self):
    self.assertNone(f for t in LIBRARIES.values() for f in undeclared(t, t.deps))

  def test_an_undeclared_import_is_found(self):
    faults = list(undeclared(LIBRARIES["//mosaic/analysis:analysis"], allowed=[]))
    self.assertRegex(faults[0], r"^mosaic/analysis/\w+.py:\d+ imports .* lacks //mosaic/ir:ir$")

  def test_a_test_imports_only_what_it_is_given(self):
    tests = (t for t in TARGETS.values() if t.package and t.label not in LIBRARIES)
    tests = (t for t in tests if not t.label.endswith(":init"))
    self.assertNone(f for t in tests for f in undeclared(t, reachable(t.label)))

  def test_each_dependency_exists_and_is_visible(self):
    self.assertNone(
      f"{target.label} depends on {dep}, which "
      + ("is not visible to it" if dep in TARGETS else "does not exist")
      for target in TARGETS.values()
      for dep in target.deps
      if not dep.startswith("//tools:")
      and not (dep in TARGETS and TARGETS[dep].is_visible_to(target.package))
    )

  def test_there_is_no_cycle(self):
    graphlib.TopologicalSorter({t.label: t.deps for t in TARGETS.values()}).prepare()

  def test_each_listed_module_exists(self):
    self.assertNone(f"{OWNERS[m]} lists {m}" for m in OWNERS if not (ROOT / m).exists())

  def test_the_wheel_has_every_library(self):
    self.assertNone(LIBRARIES.keys() - reachable("//:components"))

  def test_jaxs_private_names_stay_in_compat(self):
    self.assertNone(
      f"{module}:{line} imports {name}"
      for module in OWNERS
      if not module.startswith("pallas/compat/") and not module.endswith("/jax_internals.py")
      for line, name in imports(module)
      if name.startswith("jax._src")
    )

  def test_mosaic_imports_nothing_of_jax(self):
    self.assertNone(
      f"{module}:{line} imports {name}"
      for target in LIBRARIES.values()
      if target.package.startswith("mosaic")
      for module in target.modules
      for line, name in imports(module)
      if name.partition(".")[0] in ("jax", "jaxlib")
    )


if __name__ == "__main__":
  absltest.main()
