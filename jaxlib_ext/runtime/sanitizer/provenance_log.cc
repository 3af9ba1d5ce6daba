#include "jaxlib_ext/runtime/sanitizer/provenance_log.h"

#include <cstring>
#include <utility>

namespace smalti::runtime::sanitizer {
namespace {

const char* NextString(const char* text) {
  return text + std::strlen(text) + 1;
}

bool Contains(const ProvenanceLog::Box& box, const Integers& index) {
  for (size_t d = 0; d < index.size(); ++d) {
    if (index[d] < box[d] || index[d] > box[index.size() + d]) return false;
  }
  return true;
}

}  // namespace

std::string DescribeTaint(const char* origins, int64_t origin,
                          const TaintedReads& tainted_reads,
                          const std::string& sink) {
  for (int64_t i = 1; i < origin; ++i) {
    origins = NextString(NextString(origins));
  }
  const auto read = tainted_reads.find(origin);
  return (read == tainted_reads.end() ? origins : read->second.Text()) +
         ". The value reaches " + sink + ". " + NextString(origins);
}

void ProvenanceLog::LogRead(int64_t origin, Site site) {
  // Copy on write: the entry of a write keeps the reads as they were.
  if (tainted_reads_.use_count() > 1) {
    tainted_reads_ = std::make_shared<TaintedReads>(*tainted_reads_);
  }
  (*tainted_reads_)[origin] = std::move(site);
}

void ProvenanceLog::LogWrite(int64_t array, Box box, Site site) {
  writes_[array][std::move(box)] = {std::move(site), ++time_, tainted_reads_};
}

std::optional<Site> ProvenanceLog::LogVisit(int64_t array, Box box,
                                            int64_t step, Site site) {
  const auto [visit, first] = visits_[array].try_emplace(std::move(box));
  Entry& entry = visit->second;
  if (!first && entry.time != step - 1) return entry.site;
  entry = {std::move(site), step, nullptr};
  return std::nullopt;
}

const ProvenanceLog::Entry* ProvenanceLog::Latest(const Entries& entries,
                                                  int64_t array,
                                                  const Integers& index) {
  const auto found = entries.find(array);
  if (found == entries.end()) return nullptr;
  const Entry* latest = nullptr;
  for (const auto& [box, entry] : found->second) {
    if (Contains(box, index) && (!latest || latest->time < entry.time)) {
      latest = &entry;
    }
  }
  return latest;
}

const ProvenanceLog::Entry* ProvenanceLog::WriteOf(
    int64_t array, const Integers& index) const {
  return Latest(writes_, array, index);
}

const ProvenanceLog::Entry* ProvenanceLog::VisitOf(
    int64_t array, const Integers& index) const {
  return Latest(visits_, array, index);
}

}  // namespace smalti::runtime::sanitizer
