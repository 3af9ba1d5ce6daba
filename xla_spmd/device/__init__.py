"""The code that one device runs between ops: collectives, exchanges and masks."""
