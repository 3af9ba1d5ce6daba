"""The call primitives: those that mean no more than the jaxpr that they hold.

Derivatives and batching rules have been applied by the time that Smalti sees a jaxpr, so a call
with custom ones is an ordinary call.
"""

from collections.abc import Mapping
from typing import Any

from jax.extend.core import Jaxpr

# By the primitive's name: the parameter that holds its body.
_BODIES = {
  "closed_call": "call_jaxpr",
  "composite": "call_jaxpr",
  "custom_jvp_call": "call_jaxpr",
  "custom_vjp_call": "call_jaxpr",
  "custom_vmap_call": "call",
  "eval_jaxpr": "call_jaxpr",
  "jit": "jaxpr",
  "remat2": "jaxpr",
  "xla_metadata_call": "jaxpr",
}

PRIMITIVES = frozenset(_BODIES)


def body(primitive: str, params: Mapping[str, Any]) -> Jaxpr:
  """The jaxpr that a call applies to its operands."""
  return params[_BODIES[primitive]]
