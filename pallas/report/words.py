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


def time_text(seconds: float) -> str:
  for unit, size in ("s", 1), ("ms", 1e-3), ("us", 1e-6):
    if seconds >= 0.9995 * size:
      return f"{float(f'{seconds / size:.3g}'):g} {unit}"
  return f"{seconds / 1e-9:.0f} ns"


def scaled_text(amount: float, unit: str) -> str:
  """With the decimal prefix that suits it: `1.97 TFLOP/s`."""
  for prefix in "", "k", "M", "G", "T":
    if amount < 999.5:
      return f"{amount:.3g} {prefix}{unit}"
    amount /= 1000
  return f"{float(f'{amount:.3g}'):g} P{unit}"
