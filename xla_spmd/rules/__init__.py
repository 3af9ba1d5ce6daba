"""Sharding rules, one family to a module. `table.py` gathers them."""
