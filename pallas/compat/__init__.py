"""All that knows JAX's private names or its version."""
