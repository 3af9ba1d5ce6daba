"""Transformations of the tile IR, one a file. `mosaic/pipeline.py` gives their order."""
