"""Numbers as people write them."""


def counted(count: int, noun: str) -> str:
  return f"{count} {noun}{'s' * (count != 1)}"


def size_text(count: float) -> str:
  """A number of bytes, as people write it."""
  for unit in "B", "KiB", "MiB":
    if count < 1024:
      return f"{round(count, 2):g} {unit}"
    count /= 1024
  return f"{round(count, 2):g} GiB"
