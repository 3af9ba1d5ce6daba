"""The runtime: loads compiled kernels, runs them under XLA, and holds uneven arrays."""
