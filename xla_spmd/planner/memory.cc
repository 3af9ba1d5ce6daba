// Live ranges of buffers, on a clock where op n runs at 2n + 1 and the steps
// before it at 2n.

#include "xla_spmd/planner/memory.h"

#include <algorithm>
#include <numeric>

namespace smalti::spmd {

int64_t PeakBytes(const Program& program, const Plan& plan,
                  const std::vector<int>& kept) {
  const int num_ops = program.ops.size();
  const int end_of_time = 2 * num_ops;
  std::vector<int> last_inside(num_ops);
  for (int n = 0; n < num_ops; ++n) {
    for (int op = n; op != kNone; op = program.ops[op].parent) {
      last_inside[op] = n;
    }
  }
  const auto bytes = [&](int b) {
    const Buffer& buffer = plan.buffers[b];
    return NumElements(buffer.shape) * program.values[buffer.value].itemsize;
  };

  // An op with an anchor passes its operand on, in the same memory.
  std::vector<int> owner(plan.buffers.size());
  std::iota(owner.begin(), owner.end(), 0);
  std::vector<int> born(owner.size()), dies(owner.size());
  for (const Step& step : plan.steps) {
    born[step.target] = dies[step.target] = 2 * step.before;
  }
  const auto use = [&](int buffer, int time) {
    dies[owner[buffer]] = std::max(dies[owner[buffer]], time);
  };
  for (int n = 0; n < num_ops; ++n) {
    const Op& op = program.ops[n];
    const std::vector<int>& buffers = plan.ops[n].buffers;
    for (int t = 0; t < op.num_operands; ++t) {
      // What a loop reads from outside lives until the loop ends.
      int user = n;
      while (program.ops[user].parent != kNone &&
             born[owner[buffers[t]]] <= 2 * program.ops[user].parent) {
        user = program.ops[user].parent;
      }
      use(buffers[t], 2 * last_inside[user] + 1);
    }
    for (size_t t = op.num_operands; t < buffers.size(); ++t) {
      born[buffers[t]] = dies[buffers[t]] = 2 * n + 1;
      if (op.anchor != kNone && op.num_operands == 1 &&
          bytes(buffers[0]) == bytes(buffers[t])) {
        owner[buffers[t]] = owner[buffers[0]];
      }
    }
  }
  for (const Step& step : plan.steps) use(step.source, 2 * step.before);
  for (int buffer : kept) use(buffer, end_of_time);

  std::vector<int64_t> change(end_of_time + 2);
  for (int b = 0; b < static_cast<int>(owner.size()); ++b) {
    if (owner[b] != b) continue;
    change[born[b]] += bytes(b);
    change[dies[b] + 1] -= bytes(b);
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  return *std::max_element(change.begin(), change.end());
}

}  // namespace smalti::spmd
