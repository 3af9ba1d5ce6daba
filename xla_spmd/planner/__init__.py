"""Propagates shardings and plans the collectives, in C++. It knows no op by name."""
