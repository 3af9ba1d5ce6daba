#include "jaxlib_ext/runtime/write_log.h"

#include <algorithm>
#include <utility>

namespace smalti::runtime {

void WriteLog::Add(uintptr_t address, int64_t length, int64_t count,
                   int64_t stride) {
  if (length <= 0 || count <= 0) return;
  if (stride == length) length *= std::exchange(count, 1);
  for (; count > 0 && !overflowed_; --count, address += stride) {
    if (!runs_.empty() && runs_.back().end == address) {
      runs_.back().end += length;
      continue;
    }
    if (runs_.size() == 2 * kMaxRuns) {
      Compact();
      overflowed_ = runs_.size() > kMaxRuns;
    }
    runs_.push_back({address, address + length});
  }
}

void WriteLog::Compact() {
  if (!std::is_sorted(runs_.begin(), runs_.end())) {
    std::sort(runs_.begin(), runs_.end());
  }
  size_t kept = 0;
  for (const Run run : runs_) {
    if (kept > 0 && run.begin <= runs_[kept - 1].end) {
      runs_[kept - 1].end = std::max(runs_[kept - 1].end, run.end);
    } else {
      runs_[kept++] = run;
    }
  }
  runs_.resize(kept);
}

void WriteLogs::Add(WriteLog log) {
  if (log.runs_.empty()) return;
  if (!log.overflowed_) log.Compact();
  std::lock_guard lock(mutex_);
  logs_.push_back(std::move(log));
}

bool WriteLogs::MayOverlap() {
  if (logs_.size() < 2) return false;
  std::vector<WriteLog::Run> all;
  for (const WriteLog& log : logs_) {
    if (log.overflowed_) return true;
    const auto added =
        all.insert(all.end(), log.runs_.begin(), log.runs_.end());
    std::inplace_merge(all.begin(), added, all.end());
  }
  const auto overlap = [](const auto& a, const auto& b) {
    return b.begin < a.end;
  };
  return std::adjacent_find(all.begin(), all.end(), overlap) != all.end();
}

}  // namespace smalti::runtime
