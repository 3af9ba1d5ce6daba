// What one worker notes on the way, so that a bad value can be traced later.
//
// A shadow is a byte for each element: zero if the element is sound, and else
// the number of its origin in a table that the compiler writes.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_TRAIL_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_TRAIL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "jaxlib_ext/runtime/sanitizer/site.h"

namespace smalti::runtime::sanitizer {

// By origin: the latest read that gave values of it.
using BadReads = std::map<int64_t, Site>;

// The report of a value from `origin` that has reached `sink`. For each origin
// in turn, `origins` has two C strings: what it is, and how to mend it.
std::string DescribeBadValue(const char* origins, int64_t origin,
                             const BadReads& bad_reads,
                             const std::string& sink);

class Trail {
 public:
  struct Note {
    Site site;
    int64_t time = 0;
    std::shared_ptr<const BadReads> bad_reads;  // As they were then.
  };

  // A box is the first index along each dimension, then the last along each.
  using Box = Integers;

  const BadReads& bad_reads() const { return *bad_reads_; }
  void NoteRead(int64_t origin, Site site);

  // A write to the output at `array` that may have stored bad values.
  void NoteWrite(int64_t array, Box box, Site site);

  // A block of the output at `array`, in `step` of the grid's row-major order.
  // Returns its last visit if a step has come between.
  std::optional<Site> NoteVisit(int64_t array, Box box, int64_t step,
                                Site site);

  // The latest note that covers an element, or null.
  const Note* WriteOf(int64_t array, const Integers& index) const;
  const Note* VisitOf(int64_t array, const Integers& index) const;

 private:
  using Notes = std::map<int64_t, std::map<Box, Note>>;  // By array.

  static const Note* Latest(const Notes& notes, int64_t array,
                            const Integers& index);

  std::shared_ptr<BadReads> bad_reads_ = std::make_shared<BadReads>();
  Notes writes_;
  Notes visits_;
  int64_t time_ = 0;
};

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_TRAIL_H_
