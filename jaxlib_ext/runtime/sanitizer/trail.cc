#include "jaxlib_ext/runtime/sanitizer/trail.h"

#include <cstring>
#include <utility>

namespace smalti::runtime::sanitizer {
namespace {

const char* NextString(const char* text) {
  return text + std::strlen(text) + 1;
}

bool Contains(const Trail::Box& box, const Integers& index) {
  for (size_t d = 0; d < index.size(); ++d) {
    if (index[d] < box[d] || index[d] > box[index.size() + d]) return false;
  }
  return true;
}

}  // namespace

std::string DescribeBadValue(const char* origins, int64_t origin,
                             const BadReads& bad_reads,
                             const std::string& sink) {
  for (int64_t i = 1; i < origin; ++i) {
    origins = NextString(NextString(origins));
  }
  const auto read = bad_reads.find(origin);
  return (read == bad_reads.end() ? origins : read->second.Text()) +
         ". The value reaches " + sink + ". " + NextString(origins);
}

void Trail::NoteRead(int64_t origin, Site site) {
  if (bad_reads_.use_count() >
      1) {  // A note of a write holds them as they were.
    bad_reads_ = std::make_shared<BadReads>(*bad_reads_);
  }
  (*bad_reads_)[origin] = std::move(site);
}

void Trail::NoteWrite(int64_t array, Box box, Site site) {
  writes_[array][std::move(box)] = {std::move(site), ++time_, bad_reads_};
}

std::optional<Site> Trail::NoteVisit(int64_t array, Box box, int64_t step,
                                     Site site) {
  const auto [visit, first] = visits_[array].try_emplace(std::move(box));
  Note& note = visit->second;
  if (!first && note.time != step - 1) return note.site;
  note = {std::move(site), step, nullptr};
  return std::nullopt;
}

const Trail::Note* Trail::Latest(const Notes& notes, int64_t array,
                                 const Integers& index) {
  const auto found = notes.find(array);
  if (found == notes.end()) return nullptr;
  const Note* latest = nullptr;
  for (const auto& [box, note] : found->second) {
    if (Contains(box, index) && (!latest || latest->time < note.time)) {
      latest = &note;
    }
  }
  return latest;
}

const Trail::Note* Trail::WriteOf(int64_t array, const Integers& index) const {
  return Latest(writes_, array, index);
}

const Trail::Note* Trail::VisitOf(int64_t array, const Integers& index) const {
  return Latest(visits_, array, index);
}

}  // namespace smalti::runtime::sanitizer
