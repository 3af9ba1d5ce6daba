// The bytes that each worker of a call has written, for a kernel of which that
// could not be proved beforehand.
//
// The tasks of one log have run in order. So if no two logs have the same byte,
// memory is as it would be had all tasks run in order.

#ifndef JAXLIB_EXT_RUNTIME_WRITE_LOG_H_
#define JAXLIB_EXT_RUNTIME_WRITE_LOG_H_

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace smalti::runtime {

// One worker's, until it goes back to a lower task.
class WriteLog {
 public:
  // An array whose unwritten elements are to become copies of `element`.
  struct Fill {
    char* begin;
    int64_t bytes;
    const char* element;
    int64_t itemsize;  // 1, 2, 4 or 8.
  };

  // Adds `count` runs of `length` bytes, `stride` apart.
  void Add(char* address, int64_t length, int64_t count, int64_t stride);

  // Every worker of a call asks for the same.
  void FillLater(Fill fill) { fills_.push_back(fill); }

 private:
  friend class WriteLogs;

  struct Run {
    char *begin, *end;
    bool operator<(const Run& other) const { return begin < other.begin; }
  };

  // Sorts the runs, and joins those that touch.
  void Compact();

  std::vector<Run> runs_;
  size_t compact_at_ = 1 << 16;  // So that rewriting a place takes no memory.
  std::vector<Fill> fills_;
};

// Those of one call.
class WriteLogs {
 public:
  // Takes over what is in `log`, and leaves it empty. Thread-safe.
  void Add(WriteLog& log);

  // False if two of the logs have a byte in common. Otherwise it fills what
  // none of them has written, and is true.
  bool Finish();

 private:
  std::mutex mutex_;
  WriteLog all_;  // Its runs are sorted.
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_WRITE_LOG_H_
