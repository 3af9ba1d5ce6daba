"""All that knows JAX's private names or its version.

A module here gives functions, records and classes, never one of JAX's modules, and gives the same
under every supported release. It names at the top only what all of them have. Anything else goes
through `probe`, so that a missing name costs one primitive and no more.
"""
