"""Kernels on a TPU's SparseCores: their subcores, memories, copies and vector operations."""
