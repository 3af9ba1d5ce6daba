"""Automatic partitioning of JAX functions, in uneven shards too."""
