"""Reads the symbols that an ELF or Mach-O object needs, which llvmlite does not expose."""

import struct
from collections.abc import Iterator

# What LLVM calls on macOS in place of memset, exp10 and sincos.
DARWIN_FUNCTIONS = ("bzero", "__bzero", "__exp10", "__exp10f", "__sincos_stret", "__sincosf_stret")


def undefined(code: bytes) -> set[str]:
  """By their names in C. Raises ValueError unless `code` is a 64-bit little-endian object."""
  if code.startswith(b"\x7fELF\x02\x01"):
    return set(_of_elf(code)) - {"_GLOBAL_OFFSET_TABLE_"}  # The linker defines that one.
  if code.startswith(b"\xcf\xfa\xed\xfe"):
    return {name.removeprefix("_") for name in _of_mach_o(code)}
  raise ValueError("it is not a 64-bit little-endian ELF or Mach-O object")


def _of_elf(code: bytes) -> Iterator[str]:
  symbol_table = 2
  start, stride, count = struct.unpack_from("<Q10xHH", code, 0x28)
  sections = [struct.unpack_from("<4xI16xQQI", code, start + i * stride) for i in range(count)]
  for kind, offset, size, strings in sections:
    if kind == symbol_table:
      for position, section in struct.iter_unpack("<I2xH16x", code[offset : offset + size]):
        if position and not section:
          yield _string(code, sections[strings][1] + position)


def _of_mach_o(code: bytes) -> Iterator[str]:
  symbol_table, undefined_external, command = 2, 1, 32
  for _ in range(struct.unpack_from("<I", code, 16)[0]):
    kind, size = struct.unpack_from("<II", code, command)
    if kind == symbol_table:
      offset, count, strings = struct.unpack_from("<III", code, command + 8)
      for position, flags in struct.iter_unpack("<IB11x", code[offset : offset + 16 * count]):
        if flags & ~0x10 == undefined_external:  # That bit marks a private symbol.
          yield _string(code, strings + position)
    command += size


def _string(code: bytes, start: int) -> str:
  return code[start : code.index(b"\0", start)].decode()
