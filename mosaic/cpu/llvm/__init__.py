"""Emission of LLVM IR, and its compilation to object code."""
