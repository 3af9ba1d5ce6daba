#include "jaxlib_ext/runtime/host.h"

#include <atomic>
#include <cstdio>

namespace smalti::runtime {
namespace {

std::atomic<HostFunction> host_function{nullptr};

}  // namespace

void SetHostFunction(HostFunction function) { host_function = function; }

Outcome CallHost(int64_t table, int64_t index, std::string& data) {
  if (const HostFunction function = host_function) {
    return function(table, index, data);
  }
  if (index != kPrintCallback) {
    return Failure{Failure::kKernel, "Python is shutting down"};
  }
  std::fwrite(data.data(), 1, data.size(), stdout);
  std::fflush(stdout);
  return std::nullopt;
}

}  // namespace smalti::runtime
