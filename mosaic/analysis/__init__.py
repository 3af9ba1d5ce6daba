"""Facts about the tile IR that passes and tools ask for, each computed in one place."""
