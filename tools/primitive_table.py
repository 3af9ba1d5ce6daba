"""Writes docs/primitives.md from the rule tables: `./bazelw run //tools:primitive_table`."""

import collections
import os
import pathlib
import sys
import textwrap
from collections.abc import Iterable

from smalti.pallas.compat import rule_tables
from smalti.pallas.compat.backends import Backend
from smalti.pallas.frontend import all_rules, lowering

all_rules.load()

PAGE = pathlib.Path("docs/primitives.md")

# Each primitive that JAX lowers for a TPU or for Triton and Smalti does not, and why.
UNSUPPORTED = {
  "dim_as_value": "Only a kernel exported with symbolic shapes has it, and compiling needs sizes.",
}

_INTRODUCTION = """\
# Supported primitives

`./bazelw run //tools:primitive_table` writes this page from the rule tables, and a test fails when
it is stale. A primitive that is not listed raises `smalti.UnsupportedError`. Those of Mosaic GPU
have rules of their own, in `pallas/frontend/gpu/`. [values.md](values.md) says where a result
differs from a chip's.

Smalti compiles the {count} primitives below, and any kernel may use any of them that its release of
JAX has. Under each release, a test shows that they include all that JAX lowers for a TPU's
TensorCore, for its [SparseCore](sparsecore.md) or for Triton, except those listed last. `sc_` marks
one of SparseCore's that JAX names like another. [`check`](checking.md) tells which a chip takes.
"""


def jax_rules() -> dict[str, set[str]]:
  """The names of the primitives that each of JAX's own backends has a rule for."""
  backends = {"tpu": Backend.MOSAIC_TPU, "triton": Backend.TRITON}
  found = {name: rule_tables.primitives_of(backend) for name, backend in backends.items()}
  return found | {"sparsecore": rule_tables.primitives_of_sparse_core()}


def _names(primitives: Iterable[str]) -> str:
  return " ".join(f"`{name}`" for name in sorted(primitives))


def _source(rule: lowering.Rule) -> str:
  package, *path = rule.__module__.split(".")
  file = "/".join(path) + ".py"
  return f"[{file}](../{file})" if package == "smalti" else "JAX's own decompositions"


def page() -> str:
  supported = lowering.RULES[lowering.COMMON]
  by_file = collections.defaultdict(set)
  for name, rule in supported.items():
    by_file[_source(rule)].add(name)
  lines = [_INTRODUCTION.format(count=len(supported)), "| Rules | Primitives |", "|---|---|"]
  lines += [f"| {file} | {_names(names)} |" for file, names in sorted(by_file.items())]
  complex_numbers = f"Only these take complex numbers: {_names(lowering.RULES[lowering.COMPLEX])}."
  lines += [
    "",
    "## Complex numbers",
    "",
    textwrap.fill(complex_numbers, 100, break_on_hyphens=False),
  ]
  lines += ["", "## Not supported", "", "| Primitive | Why |", "|---|---|"]
  lines += [f"| `{name}` | {reason} |" for name, reason in sorted(UNSUPPORTED.items())]
  return "\n".join([*lines, ""])


if __name__ == "__main__":
  path = os.environ.get("BUILD_WORKSPACE_DIRECTORY", ".") / PAGE
  path.write_text(page())
  print(f"Wrote {path}", file=sys.stderr)
