"""The native runtime that compiled kernels call; abi.h is the contract."""
