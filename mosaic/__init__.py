"""The tile IR, its passes and LLVM emission. Imports nothing of JAX."""
