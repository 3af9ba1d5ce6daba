"""The `pytest11` entry point. Every pytest process imports it, so it imports JAX only on demand.

The options become Smalti's environment variables, which reach conftest files, the import of test
modules, xdist's workers and subprocesses. Each test then runs under its own chip and settings.
"""

import argparse
import contextlib
import dataclasses
import os
import re
import sys
import unittest
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from smalti.pallas import chips
from smalti.pallas.integration import environment, pytest_summary

_FIXTURE = "smalti_chip"
_CLASS_CHIP = pytest.StashKey[str | None]()
_SUMMARY = pytest.StashKey[pytest_summary.Summary]()


@dataclasses.dataclass(frozen=True)
class _Wanted:
  chips: tuple[str, ...]  # With none, Smalti is off.
  sanitize: bool
  strict: bool


def _chip_name(name: Any) -> str:
  return str(chips.lookup(name) or chips.HOST)


def _chip_option(text: str) -> list[str]:
  try:
    return [_chip_name(name.strip()) for name in text.split(",")]
  except ValueError as error:
    raise argparse.ArgumentTypeError(str(error)) from None


def pytest_addoption(parser: pytest.Parser) -> None:
  add = parser.getgroup("smalti", "Pallas kernels on a virtual chip").addoption
  add(
    "--smalti-chip",
    action="extend",
    type=_chip_option,
    default=[],
    metavar="CHIP",
    help=f"run each test on this chip; may be repeated. One of {', '.join(chips.CHIPS)}",
  )
  add("--smalti-sanitize", action="store_true", help="find races and uninitialized values")
  add("--smalti-strict", action="store_true", help="refuse and round as the chip does")


def _variables(chip: str, sanitize: bool, strict: bool) -> dict[str, str]:
  return {
    "SMALTI_CHIP": chip,
    "SMALTI_SANITIZE": str(int(sanitize)),
    "SMALTI_STRICT": str(int(strict)),
  }


def _is_asked_for(options: argparse.Namespace) -> bool:
  return bool(options.smalti_chip or options.smalti_sanitize or options.smalti_strict)


def _for_all_tests(options: argparse.Namespace) -> _Wanted:
  try:
    named = options.smalti_chip or [environment.chip() or chips.HOST]
    sanitize = options.smalti_sanitize or environment.sanitize()
    return _Wanted(
      tuple(dict.fromkeys(named)), sanitize, options.smalti_strict or environment.strict()
    )
  except ValueError as error:
    raise pytest.UsageError(str(error)) from None


def _follow_environment() -> None:
  if "jax" in sys.modules:  # Or else JAX will ask Smalti's plugin when it starts.
    from smalti.pallas.integration import activation

    activation.enable_from_environment()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
  try:
    with pytest.MonkeyPatch.context() as patch:
      for name, value in variables.items():
        patch.setenv(name, value)
      yield
  finally:
    _follow_environment()  # JAX may have started meanwhile, and taken them for good.


def _switch_on(config: pytest.Config, options: argparse.Namespace) -> None:
  if _is_asked_for(options):
    wanted = _for_all_tests(options)
    if wanted.strict and chips.HOST in wanted.chips:
      raise pytest.UsageError("--smalti-strict needs a chip, such as --smalti-chip=tpu-v5e")
    stack = contextlib.ExitStack()
    stack.enter_context(_environment(_variables(wanted.chips[0], wanted.sanitize, wanted.strict)))
    config.add_cleanup(stack.close)
    _follow_environment()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
  _switch_on(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
  config.addinivalue_line(
    "markers",
    "smalti(chips, sanitize, strict): run on these virtual chips, or without Smalti for chips=[]",
  )
  if not os.environ.get("SMALTI_CHIP"):  # A conftest file has loaded this plugin, and so too late.
    _switch_on(config, config.option)
  config.stash[_SUMMARY] = pytest_summary.Summary()
  config.pluginmanager.register(config.stash[_SUMMARY])


def _wanted(
  node: pytest.Item | pytest.Collector, own: Sequence[pytest.Mark] = ()
) -> _Wanted | None:
  """By the options, and then by the marks from the outermost in. None if nothing asks."""
  marks = [*reversed(list(node.iter_markers("smalti"))), *(m for m in own if m.name == "smalti")]
  if not (marks or _is_asked_for(node.config.option)):
    return None
  wanted = _for_all_tests(node.config.option)
  for mark in marks:
    try:
      wanted = _marked(wanted, *mark.args, **mark.kwargs)
    except (TypeError, ValueError) as error:
      pytest.fail(f"The mark `smalti` of {node.nodeid} is wrong: {error}", pytrace=False)
  return wanted


def _marked(
  wanted: _Wanted, chips: Any = ..., *, sanitize: bool | None = None, strict: bool | None = None
) -> _Wanted:
  if chips is not ...:
    names = [chips] if isinstance(chips, str) else chips or ()
    wanted = dataclasses.replace(wanted, chips=tuple(dict.fromkeys(map(_chip_name, names))))
  if sanitize is not None:  # There is no `strict` without it.
    wanted = dataclasses.replace(wanted, sanitize=sanitize, strict=wanted.strict and sanitize)
  return wanted if strict is None else dataclasses.replace(wanted, strict=strict)


# A test for each chip.


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
  wanted = _wanted(metafunc.definition)
  given = (str(mark.args[:1]) for mark in metafunc.definition.iter_markers("parametrize"))
  if wanted and len(wanted.chips) > 1 and not any(re.search(rf"\b{_FIXTURE}\b", x) for x in given):
    if _FIXTURE not in metafunc.fixturenames:
      metafunc.fixturenames.append(_FIXTURE)
    metafunc.parametrize(_FIXTURE, wanted.chips)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
  collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Generator[None, Any, Any]:
  """unittest's tests cannot be parametrised, so their class is collected once for each chip."""
  node = yield
  if not (
    isinstance(node, pytest.Class) and isinstance(obj, type) and issubclass(obj, unittest.TestCase)
  ):
    return node
  # Asking for `node.obj` gives the node the marks of the class.
  methods = (getattr(node.obj, test) for test in unittest.TestLoader().getTestCaseNames(obj))
  each = (_wanted(node, getattr(method, "pytestmark", ())) for method in methods)
  named = list(dict.fromkeys(chip for wanted in each if wanted for chip in wanted.chips))
  if len(named) < 2:
    return node
  copies = [type(node).from_parent(collector, name=name) for _ in range(len(named) + 1)]
  for copy, chip in zip(copies, [*named, None]):
    copy.stash[_CLASS_CHIP] = chip
  return copies


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
  collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
  """Leaves each copy of a class the tests that are for its chip, or for none."""
  report = yield
  if _CLASS_CHIP in collector.stash:
    own, items, report.result = collector.stash[_CLASS_CHIP], report.result, []
    for item in items:
      named = getattr(_wanted(item), "chips", ())
      if own in (named or [None]):
        report.result.append(_named_for(item, f"{item.name}[{own}]") if named[1:] else item)
  return report


def _named_for(item: Any, name: str) -> pytest.Item:
  class OnOneChip(type(item)):  # type: ignore[misc]
    def _getinstance(self) -> unittest.TestCase:
      case = self.cls(item.name)
      setattr(case, name, getattr(case, item.name))  # pytest looks for a method of the item's name.
      return case

  return OnOneChip.from_parent(item.parent, name=name)


def _chip_of(item: pytest.Item, wanted: _Wanted) -> str | None:
  if _FIXTURE in (params := getattr(getattr(item, "callspec", None), "params", {})):
    return _chip_name(params[_FIXTURE])
  assert item.parent is not None
  return item.parent.stash.get(_CLASS_CHIP, None) or next(iter(wanted.chips), None)


@pytest.fixture
def smalti_chip() -> str | None:
  """The name of the virtual chip that the test runs on, or None."""
  return environment.chip()


# Running.

_RUNNING = pytest.StashKey[contextlib.ExitStack]()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
  stack = item.stash[_RUNNING] = contextlib.ExitStack()
  if wanted := _wanted(item):
    from smalti.pallas.integration import activation

    chip = _chip_of(item, wanted)
    sanitize, strict = bool(chip) and wanted.sanitize, bool(chip) and wanted.strict
    stack.enter_context(_environment(_variables(chip or "", sanitize, strict)))
    stack.enter_context(activation.enabled(chip))
    stack.enter_context(item.config.stash[_SUMMARY].watching(item))
    if chip is None:
      activation.disable()
  yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
  with item.stash.get(_RUNNING, contextlib.ExitStack()):
    yield
