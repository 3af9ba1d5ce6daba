"""The back end for CPUs. `pipeline.py` lists its passes in order."""
