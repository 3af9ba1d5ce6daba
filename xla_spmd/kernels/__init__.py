"""Splits Pallas kernels over devices, by their index maps."""
