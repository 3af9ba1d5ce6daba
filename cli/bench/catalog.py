"""The workloads by name, with the virtual chip of each."""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
  from smalti.cli.bench.workload import Workload


class Entry(NamedTuple):
  chip: str
  module: str  # Imported only under the chip, since kernels may ask what it is as they load.
  function: str
  options: dict[str, Any] = {}

  def build(self, scale: int, **options: Any) -> "Workload":
    module = importlib.import_module(f"smalti.cli.bench.{self.module}")
    return getattr(module, self.function)(scale, **self.options, **options)


_TPU = "tpu-v5e"
WORKLOADS = {
  "matmul": Entry(_TPU, "tpu_kernels", "matmul"),
  "matmul_bf16": Entry(_TPU, "tpu_kernels", "matmul", {"dtype": "bfloat16"}),
  "matmul_int8": Entry(_TPU, "own_kernels", "matmul_int8"),
  "flash_attention": Entry(_TPU, "tpu_kernels", "flash_attention"),
  "flash_attention_causal": Entry(_TPU, "tpu_kernels", "flash_attention", {"causal": True}),
  "flash_attention_grad": Entry(_TPU, "tpu_kernels", "flash_attention_grad"),
  "splash_attention": Entry(_TPU, "tpu_kernels", "splash_attention"),
  "grouped_matmul": Entry(_TPU, "tpu_kernels", "grouped_matmul"),
  "paged_attention": Entry(_TPU, "tpu_kernels", "paged_attention"),
  "elementwise": Entry(_TPU, "own_kernels", "elementwise"),
  "softmax": Entry(_TPU, "own_kernels", "softmax"),
  "layer_norm": Entry(_TPU, "own_kernels", "layer_norm"),
  "hopper_matmul": Entry("h100", "gpu_kernels", "hopper_matmul"),
  "hopper_attention": Entry("h100", "gpu_kernels", "hopper_attention"),
}
