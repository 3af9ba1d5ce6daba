"""The call primitives: those that mean no more than the jaxpr that they hold.

Derivatives and batching rules have been applied by the time that Smalti sees a jaxpr, so a call
with custom ones is an ordinary call.
"""

from collections.abc import Callable, Mapping
from typing import Any

from jax.extend.core import Jaxpr

PRIMITIVES = frozenset(
  """
  call closed_call composite custom_jvp_call custom_vjp_call custom_vmap_call eval_jaxpr jit remat2
  xla_metadata_call
  """.split()
)

# For primitives that become other code only when they are lowered. Each takes the platform and an
# equation's parameters, and gives the JAX function that stands for the equation there.
EXPANSIONS: dict[Any, Callable[..., Callable[..., Any]]] = {}

# Which of these holds the body depends on the primitive, and on the release of JAX.
BODY_PARAMETERS = ("jaxpr", "call_jaxpr", "call")


def body(params: Mapping[str, Any]) -> Jaxpr:
  """The jaxpr that a call with these parameters applies to its operands."""
  return next(params[name] for name in BODY_PARAMETERS if name in params)
