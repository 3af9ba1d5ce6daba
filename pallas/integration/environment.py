"""Reads the environment variables that switch Smalti on."""

import os

CHECK_FOLDER = "_SMALTI_CHECK_FOLDER"  # By which `smalti check` reaches a script's subprocesses.
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def flag(name: str) -> bool:
  """The value of a boolean variable; false if it is unset."""
  value = os.environ.get(name, "")
  word = value.strip().lower()
  if word not in _TRUE + _FALSE:
    raise ValueError(f"{name}={value!r} is not a boolean. Set it to 1 or 0.")
  return word in _TRUE


def sanitize() -> bool:
  return flag("SMALTI_SANITIZE")


def strict() -> bool:
  return flag("SMALTI_STRICT")


def libtpu() -> bool | None:
  """Whether `SMALTI_LIBTPU` asks for libtpu's verdict or forbids it; None if it is unset."""
  return flag("SMALTI_LIBTPU") if os.environ.get("SMALTI_LIBTPU") else None


def chip() -> str | None:
  """The name of the chip in `SMALTI_CHIP`, or None for the host."""
  from smalti.pallas import chips  # Not at the top: every JAX process imports this module.

  try:
    found = chips.lookup(os.environ.get("SMALTI_CHIP", "").strip() or None)
  except ValueError as error:
    raise ValueError(f"SMALTI_CHIP: {error}") from None
  return None if found is None else found.name


def asks_for_smalti() -> bool:
  """Whether any of these is set to anything but "off". A mistyped value counts."""
  flags = (os.environ.get(f"SMALTI_{name}", "").strip().lower() for name in ("SANITIZE", "STRICT"))
  return bool(os.environ.get("SMALTI_CHIP", "").strip()) or any(f not in _FALSE for f in flags)
