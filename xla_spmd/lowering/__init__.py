"""From a plan to a `shard_map` program, and to the report on it."""
