"""The passes that any target needs, one a file."""
