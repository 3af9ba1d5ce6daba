#include "jaxlib_ext/runtime/kernel.h"

#include <mutex>
#include <unordered_map>
#include <utility>

namespace smalti::runtime {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<std::string, std::weak_ptr<Kernel>> kernels;
  std::vector<uintptr_t> dead_entries;
};

Registry& TheRegistry() {
  static Registry& registry = *new Registry;
  return registry;
}

void Retire(Kernel* kernel) {
  Registry& registry = TheRegistry();
  std::lock_guard lock(registry.mutex);
  // The key may have been registered again in the meantime.
  const auto it = registry.kernels.find(kernel->key);
  if (it != registry.kernels.end() && it->second.expired()) {
    registry.kernels.erase(it);
  }
  registry.dead_entries.push_back(reinterpret_cast<uintptr_t>(kernel->main));
  delete kernel;
}

}  // namespace

std::shared_ptr<Kernel> RegisterKernel(Kernel kernel) {
  std::shared_ptr<Kernel> shared(new Kernel(std::move(kernel)), &Retire);
  std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().kernels[shared->key] = shared;
  return shared;
}

std::shared_ptr<Kernel> FindKernel(const std::string& key) {
  Registry& registry = TheRegistry();
  std::lock_guard lock(registry.mutex);
  const auto it = registry.kernels.find(key);
  return it == registry.kernels.end() ? nullptr : it->second.lock();
}

std::vector<uintptr_t> TakeDeadEntries() {
  std::lock_guard lock(TheRegistry().mutex);
  return std::exchange(TheRegistry().dead_entries, {});
}

}  // namespace smalti::runtime
