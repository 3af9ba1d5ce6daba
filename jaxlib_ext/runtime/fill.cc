#include "jaxlib_ext/runtime/fill.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <thread>

#include "jaxlib_ext/runtime/system.h"

namespace smalti::runtime {
namespace {

void FillChunk(char* data, size_t size, uint64_t word) {
  uint64_t line[8];
  std::fill_n(line, 8, word);
  for (; size >= sizeof(line); size -= sizeof(line), data += sizeof(line)) {
    std::memcpy(data, line, sizeof(line));
  }
  std::copy_n(reinterpret_cast<const char*>(line), size, data);
}

}  // namespace

void FillWithWord(void* data, size_t size, uint64_t word, int64_t threads,
                  const Schedule& schedule) {
  char* const bytes = static_cast<char*>(data);
  if (size <= kHugePage || threads <= 1) return FillChunk(bytes, size, word);
  struct Progress {
    std::atomic<size_t> taken{0}, done{0};
  };
  const size_t chunks = (size + kHugePage - 1) / kHugePage;
  const auto progress = std::make_shared<Progress>();
  const auto work = [=] {
    for (size_t i; (i = progress->taken++) < chunks; ++progress->done) {
      FillChunk(bytes + i * kHugePage,
                std::min(kHugePage, size - i * kHugePage), word);
    }
  };
  for (size_t i = 1; i < std::min<size_t>(threads, chunks); ++i) schedule(work);
  work();
  while (progress->done < chunks) std::this_thread::yield();
}

}  // namespace smalti::runtime
