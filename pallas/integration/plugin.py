"""The `jax_plugins` entry point. Every JAX process imports it, so it imports next to nothing."""

from smalti.pallas.integration import environment


def initialize() -> None:
  """Called by JAX just before it creates its backends, perhaps inside the first trace."""
  if environment.asks_for_smalti():
    from smalti.pallas.compat import jax_version

    try:
      from smalti.pallas.integration import activation

      activation.enable_from_environment()
    except (ImportError, AttributeError):
      jax_version.require_supported()  # The likely cause, which JAX then logs.
      raise
