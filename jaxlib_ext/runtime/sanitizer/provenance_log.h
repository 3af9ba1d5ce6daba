// Where one worker read and stored tainted values, for a report to name.
//
// A value is tainted if it is uninitialized or was read out of bounds. Its
// shadow holds the number of its origin in a table that the compiler writes, or
// zero if the value is clean.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_PROVENANCE_LOG_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_PROVENANCE_LOG_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "jaxlib_ext/runtime/sanitizer/site.h"

namespace smalti::runtime::sanitizer {

// By origin: the latest read that gave values of it.
using TaintedReads = std::map<int64_t, Site>;

// The report of a value from `origin` that has reached `sink`. For each origin
// in turn, `origins` has two C strings: what it is, and how to mend it.
std::string DescribeTaint(const char* origins, int64_t origin,
                          const TaintedReads& tainted_reads,
                          const std::string& sink);

class ProvenanceLog {
 public:
  struct Entry {
    Site site;
    int64_t time = 0;
    std::shared_ptr<const TaintedReads> tainted_reads;  // As they were then.
  };

  // A box is the first index along each dimension, then the last along each.
  using Box = Integers;

  const TaintedReads& tainted_reads() const { return *tainted_reads_; }
  void LogRead(int64_t origin, Site site);

  // A write to the output at `array` that may have stored tainted values.
  void LogWrite(int64_t array, Box box, Site site);

  // A block of the output at `array`, in `step` of the grid's row-major order.
  // Returns its last visit if a step has come between.
  std::optional<Site> LogVisit(int64_t array, Box box, int64_t step, Site site);

  // The latest entry that covers an element, or null.
  const Entry* WriteOf(int64_t array, const Integers& index) const;
  const Entry* VisitOf(int64_t array, const Integers& index) const;

 private:
  using Entries = std::map<int64_t, std::map<Box, Entry>>;  // By array.

  static const Entry* Latest(const Entries& entries, int64_t array,
                             const Integers& index);

  std::shared_ptr<TaintedReads> tainted_reads_ =
      std::make_shared<TaintedReads>();
  Entries writes_;
  Entries visits_;
  int64_t time_ = 0;
};

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_PROVENANCE_LOG_H_
