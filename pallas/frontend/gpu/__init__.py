"""The frontend for Mosaic GPU kernels. It is imported at the first such kernel."""
