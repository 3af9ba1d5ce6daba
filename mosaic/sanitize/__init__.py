"""The sanitizer: passes that make a kernel find its own bugs as it runs."""
