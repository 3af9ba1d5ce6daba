"""Which releases of JAX Smalti runs under. Imports nothing private, so it loads under any."""

import functools
import re
import warnings

import jax
import jaxlib

# The three newest minor series, oldest first. docs/building.md tells how to add a release.
TESTED = ("0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.0.1", "0.12.1", "0.12.2")


def _numbers(version: str) -> tuple[int, ...]:
  """`0.12.3.dev20270101` gives (0, 12, 3)."""
  return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def require_supported() -> None:
  """Raises for a release outside the tested series, and warns once of an untested one inside."""
  _check(jax.__version__, jaxlib.__version__)


@functools.cache
def _check(jax_version: str, jaxlib_version: str) -> None:
  oldest, newest = TESTED[0], TESTED[-1]
  installed = {"jax": jax_version, "jaxlib": jaxlib_version}
  major, minor = _numbers(newest)[:2]
  for package, version in installed.items():
    too_old = _numbers(version) < _numbers(oldest)
    if too_old or _numbers(version)[:2] > (major, minor):
      advice = "Run" if too_old else "Upgrade Smalti, or run"
      raise RuntimeError(
        f"Smalti supports JAX versions from {oldest} to {major}.{minor}.x, but {package} {version} "
        "is installed, and Smalti relies on parts of JAX that change from series to series. "
        f"{advice}: pip install --upgrade 'jax>={oldest},<{major}.{minor + 1}'"
      )
  for package, version in installed.items():
    if version.partition("+")[0] not in TESTED:  # A local build counts as its release.
      warnings.warn(
        f"Smalti has not been tested with {package} {version}; the newest tested version is "
        f"{newest}. A kernel that uses what has changed since may raise `UnsupportedError`.",
        stacklevel=3,
      )
      return
