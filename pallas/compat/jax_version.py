"""Refuses a JAX that Smalti was not tested with. Imports nothing private, so it always loads."""

import jax
import jaxlib

# Smalti reads JAX's private modules, which change even in patch releases.
TESTED = "0.12.1"


def require_tested() -> None:
  """Raises unless jax and jaxlib are the tested release, or a local build of it."""
  for package in (jax, jaxlib):
    if package.__version__.partition("+")[0] != TESTED:
      raise RuntimeError(
        f"Smalti is tested with JAX version {TESTED}, but {package.__name__}"
        f" {package.__version__} is installed, and Smalti relies on parts of JAX that change"
        f" in every release. Run: pip install jax=={TESTED} jaxlib=={TESTED}"
      )
