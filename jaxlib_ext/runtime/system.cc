#include "jaxlib_ext/runtime/system.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <system_error>

namespace smalti::runtime {

void PreferHugePages([[maybe_unused]] void* data,
                     [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t head = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (bytes < head + kHugePage) return;
  madvise(static_cast<char*>(data) + head,
          (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void StartThread(void* (*run)(void*), void* argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{8} << 20);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread;
  const int error = pthread_create(&thread, &attributes, run, argument);
  pthread_attr_destroy(&attributes);
  if (error) throw std::system_error(error, std::generic_category());
}

}  // namespace smalti::runtime
