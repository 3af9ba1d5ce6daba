"""Compiles a function's kernel for another processor."""

import jax

from smalti.mosaic.cpu import pipeline
from smalti.pallas.frontend.semantics import Semantics
from smalti.pallas.integration import hook


def _kernel_equations(jaxpr):
  for eqn in jaxpr.eqns:
    if eqn.primitive in hook.FRONTENDS:
      yield eqn
    elif "jaxpr" in eqn.params or "call_jaxpr" in eqn.params:
      yield from _kernel_equations(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"])


def cross_compile(function, args, machine):
  """The LLVM IR of the one kernel that `function` calls, and the kernel."""
  (eqn,) = _kernel_equations(jax.make_jaxpr(function)(*args))
  sides = ([v.aval for v in side] for side in (eqn.invars, eqn.outvars))
  kernel = hook.FRONTENDS[eqn.primitive](
    *sides, eqn.params, Semantics.of_call(eqn.params, None)
  ).kernel
  return pipeline.to_llvm(kernel, machine, verify=True), kernel
