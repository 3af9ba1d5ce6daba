#include "jaxlib_ext/runtime/sanitizer/state.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <new>
#include <numeric>

namespace smalti::runtime::sanitizer {
namespace {

bool AllZero(const uint8_t* bytes, int64_t size) {
  return size == 0 || (!*bytes && !std::memcmp(bytes, bytes + 1, size - 1));
}

}  // namespace

std::string WorkerState::ElementText(BufferId buffer, Integers index) const {
  if (const auto shard = shard_origins.find(buffer);
      shard != shard_origins.end()) {
    for (size_t d = 0; d < std::min(index.size(), shard->second.size()); ++d)
      index[d] += shard->second[d];
  }
  return IndexText(index);
}

WorkerState& CallState::AddWorker() {
  std::lock_guard lock(mutex_);
  return workers_.emplace_back();
}

uint8_t* CallState::ShadowOf(BufferId buffer, Shadow shadow) {
  std::lock_guard lock(mutex_);
  Allocated*& found = by_buffer_[buffer];
  if (!found) {
    const int64_t size =
        std::accumulate(shadow.shape.begin(), shadow.shape.end(),
                        shadow.itemsize, std::multiplies<>());
    std::unique_ptr<uint8_t[]> bytes(new (std::nothrow) uint8_t[size]);
    if (!bytes) return nullptr;
    std::memset(bytes.get(), shadow.itemsize == 1 ? shadow.initial : 0, size);
    for (int64_t i = 0; shadow.itemsize > 1 && i < size; i += shadow.itemsize) {
      bytes[i] = shadow.initial;
    }
    found = &shadows_.emplace_back(
        Allocated{shadow, buffer, size, std::move(bytes)});
  }
  // A peer may have asked before the owner, who alone says what it is.
  if (shadow.output) found->output = std::move(shadow.output);
  return found->bytes.get();
}

std::string CallState::DescribeOutput(const Allocated& shadow,
                                      int64_t flat) const {
  const uint8_t* bytes = shadow.bytes.get();
  const int64_t step = shadow.itemsize, origin = bytes[flat * step];
  int64_t others = 0;
  for (int64_t i = (flat + 1) * step; i < shadow.size; i += step) {
    others += bytes[i] == origin;
  }
  const Integers index = Unravel(flat, shadow.shape);
  const std::string elements =
      "element " + workers_.front().ElementText(shadow.buffer, index) +
      (others ? " and " + std::to_string(others) + " more of " : " of ");
  const int64_t array = shadow.buffer.first;

  if (origin == shadow.initial) {
    const std::string text =
        "never written: " + elements + shadow.output->Text();
    for (const WorkerState& worker : workers_) {
      if (const ProvenanceLog::Entry* visit =
              worker.provenance.VisitOf(array, index)) {
        return text + ". It lies in " + visit->site.Text() +
               ". Write the whole of each block that a step visits.";
      }
    }
    return text +
           ". Make the grid, index map or copies cover the whole output, or "
           "alias it to an input that holds what they leave out.";
  }
  const char* origins = workers_.front().origins;
  for (const WorkerState& worker : workers_) {
    if (const ProvenanceLog::Entry* write =
            worker.provenance.WriteOf(array, index)) {
      return DescribeTaint(origins, origin, *write->tainted_reads,
                           elements + write->site.Text());
    }
  }
  return DescribeTaint(origins, origin, {}, elements + shadow.output->Text());
}

std::optional<std::string> CallState::Verdict() const {
  for (const WorkerState& worker : workers_) {
    if (auto report = worker.ordering.Leftover()) return report;
  }
  for (const Allocated& shadow : shadows_) {
    const uint8_t* bytes = shadow.bytes.get();
    if (!shadow.output || AllZero(bytes, shadow.size)) continue;
    for (int64_t i = 0; i < shadow.size; i += shadow.itemsize) {
      if (bytes[i]) return DescribeOutput(shadow, i / shadow.itemsize);
    }
  }
  return std::nullopt;
}

}  // namespace smalti::runtime::sanitizer
