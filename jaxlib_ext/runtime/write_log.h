// The bytes that each worker of a call has written, for a kernel whose tasks
// could not be proved beforehand to write different places.
//
// A worker takes its tasks in order. So if no two workers have written the same
// byte, memory is as one worker would have left it.

#ifndef JAXLIB_EXT_RUNTIME_WRITE_LOG_H_
#define JAXLIB_EXT_RUNTIME_WRITE_LOG_H_

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace smalti::runtime {

// One worker's.
class WriteLog {
 public:
  // Beyond this many separate runs it gives up, and may overlap any other.
  static constexpr size_t kMaxRuns = 1 << 20;

  // Adds `count` runs of `length` bytes, `stride` apart.
  void Add(uintptr_t address, int64_t length, int64_t count, int64_t stride);

 private:
  friend class WriteLogs;

  struct Run {
    uintptr_t begin, end;
    bool operator<(const Run& other) const { return begin < other.begin; }
  };

  // Sorts the runs, and joins those that touch.
  void Compact();

  std::vector<Run> runs_;
  bool overflowed_ = false;
};

// Those of one call.
class WriteLogs {
 public:
  void Add(WriteLog log);  // Thread-safe.

  // Whether two of the logs may have a byte in common.
  bool MayOverlap();

 private:
  std::mutex mutex_;
  std::vector<WriteLog> logs_;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_WRITE_LOG_H_
