"""The part of the kernel language that belongs to Triton."""
