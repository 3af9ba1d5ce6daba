"""Reads the Python targets of BUILD files without Bazel, by running the files as Python."""

import builtins
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Target:
  label: str  # In full, as `//mosaic/ir:ir`.
  kind: str
  modules: tuple[str, ...]  # Its `.py` files and its extensions' `.pyi` files, from the root.
  deps: tuple[str, ...]
  visibility: tuple[str, ...]

  @property
  def package(self) -> str:
    return _split(self.label)[0]

  def is_visible_to(self, package: str) -> bool:
    return package == self.package or any(
      package == folder or (scope == "__subpackages__" and _is_below(package, folder))
      for folder, scope in map(_split, self.visibility)
    )


def _split(label: str) -> tuple[str, str]:
  folder, _, name = label.removeprefix("//").partition(":")
  return folder, name


def _is_below(path: str, folder: str) -> bool:
  return pathlib.PurePath(folder) in pathlib.PurePath(path).parents


class _Native:
  """Bazel's `native` module for one package. Rules other than Python's do nothing."""

  def __init__(self, root: pathlib.Path, package: str, packages: Sequence[str]):
    self._folder, self._package = root / package, package
    self._subpackages = [root / other for other in packages if _is_below(other, package)]
    self.targets: list[Target] = []

  def package_name(self) -> str:
    return self._package

  def subpackages(self, **_: Any) -> list[str]:
    return []

  def glob(self, include: Iterable[str], exclude: Iterable[str] = (), **_: Any) -> list[str]:
    def matches(patterns: Iterable[str]) -> set[pathlib.Path]:
      return {path for pattern in patterns for path in self._folder.glob(pattern)}

    return sorted(
      str(path.relative_to(self._folder))
      for path in matches(include) - matches(exclude)
      if not any(map(path.is_relative_to, self._subpackages))
    )

  def __getattr__(self, kind: str) -> Callable[..., None]:
    return functools.partial(self._add, kind) if kind.startswith("py_") else lambda *_, **__: None

  def _add(self, kind: str, name: str, **attributes: Any) -> None:
    files = [*attributes.get("srcs", ()), *attributes.get("data", ())]
    modules = (str(pathlib.Path(self._package, f)) for f in files if f.endswith((".py", ".pyi")))
    deps, visibility = (
      tuple(self._label(x) for x in attributes.get(key, ()) if not x.startswith("@"))
      for key in ("deps", "visibility")
    )
    self.targets.append(Target(self._label(name), kind, tuple(modules), deps, visibility))

  def _label(self, text: str) -> str:
    if not text.startswith("//"):
      return f"//{self._package}:{text.removeprefix(':')}"
    return text if ":" in text else f"{text}:{pathlib.Path(text).name}"


class _Scope(dict[str, Any]):
  """The names of a BUILD file: the macros, Python's own, and else `native`'s."""

  def __missing__(self, name: str) -> Any:
    return getattr(builtins, name, None) or getattr(self["native"], name)


def read(root: pathlib.Path, packages: Sequence[str]) -> dict[str, Target]:
  """The Python targets of `packages`, by label."""
  macros = compile((root / "tools/defs.bzl").read_text(), "tools/defs.bzl", "exec")
  targets: dict[str, Target] = {}
  for package in packages:
    native, build = _Native(root, package, packages), root / package / "BUILD"
    scope = _Scope(native=native)
    exec(macros, scope)
    exec(compile(build.read_text(), build, "exec"), scope)
    targets |= {target.label: target for target in native.targets}
  return targets
