"""From a kernel's jaxpr to tile IR. `lowering.py` is the driver."""
