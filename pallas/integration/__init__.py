"""Switching Smalti on: settings, virtual chips, and the hook into JAX's lowering."""
