"""Rewrites a program on several devices so that a kernel's error ends it on all of them."""
