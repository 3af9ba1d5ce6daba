"""Proves that memory is written before it is read. What is not proved has to be filled."""

from collections.abc import Collection

from smalti.mosaic import ir
from smalti.mosaic.analysis import blocks, peers
from smalti.mosaic.analysis.must_write import Facts, Memory, Scan
from smalti.mosaic.ir import ops


def read_before_written(region: ir.Region, roots: Collection[ir.Value]) -> set[Memory]:
  """Those of `roots`, and of the `Discard`s of them, whose new contents `region` may read."""
  if not roots:
    return set()
  scan = Scan(region, roots)
  scan.region(region, Facts())
  return scan.stale


def overwritten_blocks(grid: ops.Grid, ignored: Collection[ir.Op] = ()) -> set[ops.Block]:
  """The output blocks that each visit writes all of, and reads nothing of that it has not written.

  What they hold when a visit begins cannot matter.
  """
  outputs = {op: blocks.first_inner_axis(grid, op) for op in blocks.of(grid) if op.output}
  found = set()
  for inner in set(outputs.values()):
    alike = {op.result: op for op, axis in outputs.items() if axis == inner}
    scan = Scan(grid.step, alike, lasting=alike, ignored=ignored)
    facts = scan.run_of_steps(grid, inner, Facts())
    found |= {op for ref, op in alike.items() if ref not in scan.stale and facts.covers_all_of(ref)}
  return found


def unwritten_outputs(kernel: ir.Kernel) -> list[ops.Operand]:
  """The results, apart from aliased ones, whose first contents may be read or left in place.

  A block that is not fetched counts as written, since it is filled if need be.
  """
  body = kernel.body
  outputs = [op for op in body.ops if isinstance(op, ops.Operand) and op.role == "output"]
  if not outputs:
    return []
  walk, used, reached = list(body.walk()), set(body.uses()), peers.reached(kernel)
  unused = {op for op in walk if isinstance(op, ops.Load) and op.result not in used}
  overwriting = set()
  for grid in (op for op in walk if isinstance(op, ops.Grid)):
    written = [op for op in blocks.of(grid) if op.output and op.result not in reached]
    proved = overwritten_blocks(grid, unused) if any(op.is_fetched for op in written) else set()
    overwriting |= {op for op in written if op in proved or not op.is_fetched}
  scan = Scan(body, [op.result for op in outputs], overwriting=overwriting, ignored=unused)
  facts, doubtful = scan.region(body, Facts()), scan.stale | reached
  return [op for op in outputs if op.result in doubtful or not facts.covers_all_of(op.result)]
