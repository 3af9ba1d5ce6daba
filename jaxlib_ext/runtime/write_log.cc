#include "jaxlib_ext/runtime/write_log.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "jaxlib_ext/runtime/fill.h"

namespace smalti::runtime {
namespace {

void Repeat(const WriteLog::Fill& fill, char* begin, char* end) {
  if (begin >= end) return;
  uint64_t word;
  for (size_t at = 0; at < sizeof(word); at += fill.itemsize) {
    std::memcpy(reinterpret_cast<char*>(&word) + at, fill.element,
                fill.itemsize);
  }
  FillWithWord(begin, end - begin, word, 1, nullptr);
}

}  // namespace

void WriteLog::Add(char* address, int64_t length, int64_t count,
                   int64_t stride) {
  if (length <= 0 || count <= 0) return;
  if (stride == length) length *= std::exchange(count, 1);
  for (int64_t i = 0; i < count; ++i) {
    char* const begin = address + i * stride;
    if (!runs_.empty() && runs_.back().end == begin) {
      runs_.back().end += length;
      continue;
    }
    if (runs_.size() == compact_at_) Compact();
    runs_.push_back({begin, begin + length});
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
  compact_at_ = std::max(compact_at_, 4 * kept);
}

void WriteLogs::Add(WriteLog& taken) {
  if (taken.runs_.empty() && taken.fills_.empty()) return;
  WriteLog log = std::exchange(taken, {});
  log.Compact();
  std::lock_guard lock(mutex_);
  auto& runs = all_.runs_;
  const auto added =
      runs.insert(runs.end(), log.runs_.begin(), log.runs_.end());
  std::inplace_merge(runs.begin(), added, runs.end());
  if (!log.fills_.empty()) all_.fills_ = std::move(log.fills_);
}

bool WriteLogs::Finish() {
  using Run = WriteLog::Run;
  const std::vector<Run>& runs = all_.runs_;
  const auto overlap = [](Run a, Run b) { return b.begin < a.end; };
  if (std::adjacent_find(runs.begin(), runs.end(), overlap) != runs.end()) {
    return false;
  }
  for (const WriteLog::Fill& fill : all_.fills_) {
    char *next = fill.begin, *const end = fill.begin + fill.bytes;
    // A run may reach from one array into its neighbour.
    for (const Run run : runs) {
      Repeat(fill, next, std::min(run.begin, end));
      next = std::max(next, run.end);
    }
    Repeat(fill, next, end);
  }
  return true;
}

}  // namespace smalti::runtime
