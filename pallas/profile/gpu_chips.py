"""What each GPU is made of, and the constants that are fitted to its timings."""

import dataclasses

from smalti.pallas.chips import Chip
from smalti.pallas.profile.model import fitted

THREADS = 128  # Of a warpgroup, which has one warp in each quarter of an SM.
MAX_THREADS, MAX_BLOCKS, REGISTERS = 2048, 32, 65536  # Of an SM.
MAX_REGISTERS = 255  # Of a thread.
RESERVED_SMEM = 1024  # Bytes that CUDA takes for each block.
SMEM_BYTES = 128  # In a cycle.
TMEM_BYTES = 512  # In a cycle, to or from registers. An estimate.
L2_CYCLES = 260  # The latency of a load that hits in L2.
HBM_SECONDS = 2e-7  # What a miss adds to that.
LINK_SECONDS = 2e-6  # From one device to another.


@dataclasses.dataclass(frozen=True)
class Hardware:
  """NVIDIA's published figures, but for the width of an SM's port, which is an estimate."""

  flops: float  # Dense, in bfloat16.
  sm_flops: int  # The same for one SM, in a cycle.
  hbm_bytes: float  # In a second.
  link_bytes: float  # In a second, each way.
  l2_size: int
  port_bytes: int = 64  # Between one SM and L2, in a cycle.
  fma_cycles: int = 1  # For a warp's multiply-add.
  sfu_cycles: int = 8  # For a warp's special function.

  def clock(self, chip: Chip) -> float:
    return self.flops / self.sm_flops / chip.cores


_HOPPER = Hardware(989.4e12, 4096, 3.35e12, 450e9, 50 << 20)
_BLACKWELL = Hardware(2250e12, 8192, 8e12, 900e9, 126 << 20, port_bytes=128)
HARDWARE = {
  "a100": Hardware(312e12, 2048, 2.039e12, 300e9, 40 << 20, fma_cycles=2),
  "h100": _HOPPER,
  "h200": dataclasses.replace(_HOPPER, hbm_bytes=4.8e12),
  "b200": _BLACKWELL,
  "b300": dataclasses.replace(_BLACKWELL, sfu_cycles=4),
}
FITTED = "h100"  # The others take its constants, since they have no timings of `attention`.


@dataclasses.dataclass(frozen=True)
class Constants:
  tensor_efficiency: float = fitted(0.8, 0.6, 1, "the part of the tensor cores' peak that lasts")
  mma_cycles: float = fitted(100, 30, 400, "from a matrix instruction's last pass to its result")
  issue_cycles: float = fitted(1.2, 1, 2.5, "for an instruction, when warps compete to issue")
  stalls: float = fitted(1.3, 1, 3, "how much longer a warp takes alone, for its dependences")
  exposed: float = fitted(0.4, 0.02, 1, "the part of a warp's other units' time that is not hidden")
  sync_cycles: float = fitted(
    25, 5, 150, "to pass a barrier, or to issue a copy or a matrix product"
  )
  copy_seconds: float = fitted(5e-7, 2e-7, 1.5e-6, "the latency of a copy that hits in L2")
  l2_efficiency: float = fitted(0.5, 0.3, 1, "the part of all SMs' ports that L2 can keep busy")
  hbm_efficiency: float = fitted(0.88, 0.7, 0.95, "the part of HBM's bandwidth that copies get")
  block_seconds: float = fitted(8e-7, 1e-7, 4e-6, "to start a block and set up its barriers")
  launch_seconds: float = fitted(2e-6, 1e-6, 6e-6, "to launch a kernel")
  xla_efficiency: float = fitted(0.75, 0.3, 0.95, "the part of HBM's bandwidth that XLA gets")
