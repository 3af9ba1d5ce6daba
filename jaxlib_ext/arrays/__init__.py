"""Arrays whose shards may be uneven, and the functions that build them."""
