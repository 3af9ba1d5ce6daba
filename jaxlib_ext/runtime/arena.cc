#include "jaxlib_ext/runtime/arena.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <mutex>
#include <vector>

#include "jaxlib_ext/runtime/system.h"

namespace smalti::runtime {
namespace {

// A multiple of every system's page size.
constexpr size_t kGranule = size_t{64} << 10;
// From here on an arena competes for L2, which only a huge page fills evenly.
constexpr size_t kHugeThreshold = size_t{256} << 10;
// A vector load of the last elements may reach this far past them.
constexpr size_t kSlack = 256;

struct Block {
  char* data;
  size_t capacity;
};

struct Pool {
  std::mutex mutex;
  std::vector<Block> blocks;  // The least recently used first.
  size_t bytes = 0;
};

Pool& ThePool() {
  static Pool& pool = *new Pool;
  return pool;
}

size_t RoundUp(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

char* Map(size_t capacity) {
  const size_t padding = capacity % kHugePage == 0 ? kHugePage : 0;
  void* mapping = mmap(nullptr, capacity + padding, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* data = static_cast<char*>(mapping);
  if (padding == 0) return data;
  const size_t head = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (head) munmap(data, head);
  data += head;
  munmap(data + capacity, padding - head);
  PreferHugePages(data, capacity);
  return data;
}

// The smallest pooled block that is large enough, the warmest among equals.
Block TakePooled(size_t capacity) {
  Pool& pool = ThePool();
  std::lock_guard lock(pool.mutex);
  auto best = pool.blocks.end();
  for (auto it = pool.blocks.begin(); it != pool.blocks.end(); ++it) {
    if (it->capacity < capacity) continue;
    if (best == pool.blocks.end() || it->capacity <= best->capacity) best = it;
  }
  if (best == pool.blocks.end()) return {nullptr, 0};
  const Block block = *best;
  pool.blocks.erase(best);
  pool.bytes -= block.capacity;
  return block;
}

}  // namespace

Arena::Arena(size_t bytes, const ArenaRanges& zeroed) {
  const size_t capacity =
      RoundUp(bytes + kSlack, bytes < kHugeThreshold ? kGranule : kHugePage);
  if (const Block block = TakePooled(capacity); block.data) {
    data_ = block.data;
    capacity_ = block.capacity;
    for (auto [first, end] : zeroed) std::memset(data_ + first, 0, end - first);
  } else {
    data_ = Map(capacity);
    capacity_ = capacity;
  }
}

Arena::~Arena() {
  if (!data_) return;
  if (capacity_ > kMaxPooledArenaBytes) {
    munmap(data_, capacity_);
    return;
  }
  Pool& pool = ThePool();
  std::lock_guard lock(pool.mutex);
  pool.blocks.push_back({data_, capacity_});
  pool.bytes += capacity_;
  while (pool.bytes > kMaxPooledArenaBytes) {
    const Block oldest = pool.blocks.front();
    pool.blocks.erase(pool.blocks.begin());
    pool.bytes -= oldest.capacity;
    munmap(oldest.data, oldest.capacity);
  }
}

size_t PooledArenaBytes() {
  std::lock_guard lock(ThePool().mutex);
  return ThePool().bytes;
}

}  // namespace smalti::runtime
