"""Tells from shapes alone whether a chip will take a kernel, and explains how it would run."""
