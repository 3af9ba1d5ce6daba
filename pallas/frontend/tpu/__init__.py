"""The TPU's own part of the kernel language."""
