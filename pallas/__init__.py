"""Frontends: Pallas kernels to tile IR, virtual chips, and the hook into JAX."""
