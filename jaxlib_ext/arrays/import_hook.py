"""Acts when an optional package is imported, without importing it."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
  """Calls `action` once the module `name` has been imported, which may be at once."""
  if name in sys.modules:
    action()
  else:
    sys.meta_path.insert(0, _Finder(name, action))


class _Finder(importlib.abc.MetaPathFinder):
  def __init__(self, name: str, action: Callable[[], None]):
    self._name, self._action = name, action

  def find_spec(self, name: str, *args: Any) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
    if name != self._name:
      return None
    others = sys.meta_path[sys.meta_path.index(self) + 1 :]
    spec = next(filter(None, (finder.find_spec(name, *args) for finder in others)), None)
    if spec is not None and spec.loader is not None:
      spec.loader = _Loader(spec.loader, self._action)
    return spec


class _Loader(importlib.abc.Loader):
  def __init__(self, loader: importlib.abc.Loader, action: Callable[[], None]):
    self._loader, self._action = loader, action

  def exec_module(self, module: types.ModuleType) -> None:
    assert module.__spec__ is not None
    module.__spec__.loader = module.__loader__ = self._loader
    self._loader.exec_module(module)
    self._action()
