"""The lowering rules. Importing a module enters its rules in `lowering.RULES`."""
