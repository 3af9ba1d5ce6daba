"""The tile IR: SSA values, and operations with nested regions. `ops` lists the operations."""

from smalti.mosaic.ir.core import Kernel, Op, Ref, Region, Shape, Tile, Type, Value

__all__ = ["Kernel", "Op", "Ref", "Region", "Shape", "Tile", "Type", "Value"]
