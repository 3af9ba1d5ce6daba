"""Suites that cross components, and their harness."""
