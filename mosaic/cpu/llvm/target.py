"""The processor that code is generated for."""

import dataclasses
import functools
import os

import llvmlite.binding as llvm

# Each level of x86 vector support needs those before it. A level is the feature that names it, then
# the prefixes of the features that need it. LLVM knows this too, but llvmlite cannot ask it.
_X86_LEVELS = (
  ("sse3",),
  ("ssse3", "sse4a"),
  ("sse4.1",),
  ("sse4.2",),
  ("avx", "avx", "f16c", "fma", "vpclmulqdq", "xop", "sm3"),
  ("avx2", "avxvnni", "avxifma", "avxneconvert", "vaes", "sha512", "sm4"),
  ("avx512f", "avx512", "avx10", "amx-avx512"),
)
_AVX512 = ("avx512", "avx10", "amx-avx512")
_OTHER_DEPENDENTS = {
  "fma": _AVX512,
  "f16c": _AVX512,
  "avx512bw": ("avx512bf16", "avx512bitalg", "avx512fp16", "avx512vbmi", "avx10"),
}


def _needs(feature: str, base: str) -> bool:
  for i, level in enumerate(_X86_LEVELS):
    if level[0] == base:
      return any(feature.startswith(later) for later in _X86_LEVELS[i:])
  return feature == base or feature.startswith(_OTHER_DEPENDENTS.get(base, ()))


@dataclasses.dataclass(frozen=True)
class Target:
  """An LLVM triple, CPU name and feature string (`+avx2,+fma,-avx512f`).

  The string lists every feature that `has` should report, even one that the CPU name implies.
  """

  triple: str
  cpu: str
  features: str

  @functools.cached_property
  def _enabled(self) -> frozenset[str]:
    return frozenset(f[1:] for f in self.features.split(",") if f.startswith("+"))

  @property
  def disabled(self) -> frozenset[str]:
    return frozenset(f[1:] for f in self.features.split(",") if f.startswith("-"))

  def has(self, feature: str) -> bool:
    return feature in self._enabled

  @property
  def is_x86(self) -> bool:
    return self.triple.startswith("x86_64")

  @property
  def is_aarch64(self) -> bool:
    return self.triple.startswith(("aarch64", "arm64"))

  @property
  def vector_bytes(self) -> int:
    return 64 if self.has("avx512f") else 32 if self.has("avx2") else 16

  @property
  def vector_registers(self) -> int:
    return 16 if self.is_x86 and not self.has("avx512f") else 32

  @property
  def second_cache_bytes(self) -> int:
    """The least that a core of this kind has."""
    return 1 << 20 if self.has("avx512f") else 512 << 10 if "znver" in self.cpu else 256 << 10

  def without(self, *masked: str) -> "Target":
    """This target less the `masked` features and all those that need them."""
    kept = {f for f in self._enabled if not any(_needs(f, base) for base in masked)}
    listed = self._enabled | self.disabled
    # LLVM applies features in order, so removals go last, where nothing can imply them again.
    features = [f"+{f}" for f in sorted(kept)] + [f"-{f}" for f in sorted(listed - kept)]
    return dataclasses.replace(self, features=",".join(features))


_X86 = "x86_64-unknown-linux-gnu"
_V3 = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c"
_V4 = f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"

X86_64 = Target(_X86, "x86-64", "+sse2")
AVX2 = Target(_X86, "x86-64-v3", _V3)
AVX512 = Target(_X86, "x86-64-v4", f"{_V4},+avx512bf16,+avx512vnni")
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
APPLE = Target("arm64-apple-darwin23.0.0", "apple-m1", "+neon,+dotprod")


@functools.cache
def host() -> Target:
  """This machine, less the features that SMALTI_CPU_FEATURES masks (`-avx512f,-avxvnni`)."""
  try:
    detected = dict(llvm.get_host_cpu_features())
  except RuntimeError:  # Some systems do not tell; the CPU's name then implies them.
    detected = {}
  triple = llvm.get_process_triple()
  if triple.startswith(("aarch64", "arm64")):
    detected["neon"] = True
    if "apple" in triple:  # LLVM lists few features there, and every such processor has this one.
      detected["dotprod"] = True
  features = ",".join("-+"[present] + name for name, present in detected.items())
  masks = os.environ.get("SMALTI_CPU_FEATURES", "").replace(",", " ").split()
  for mask in masks:
    if not mask.startswith("-") or mask[1:] not in detected.keys() - {"sse", "sse2", "neon"}:
      raise ValueError(
        f"SMALTI_CPU_FEATURES has {mask!r}. It lists optional CPU features to turn off, as LLVM "
        "names them and each after a minus sign, such as '-avx512f,-avxvnni'."
      )
  return Target(triple, llvm.get_host_cpu_name(), features).without(*(m[1:] for m in masks))
