"""Smalti: an open compiler stack for Pallas."""
