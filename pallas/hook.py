"""Registers Smalti's CPU lowering rules with JAX."""


def install() -> None:
  """Registers the rules, once."""
