// For the runtime's tests: C++ lambdas as kernels and as members.

#ifndef JAXLIB_EXT_RUNTIME_TEST_KERNELS_H_
#define JAXLIB_EXT_RUNTIME_TEST_KERNELS_H_

#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/launch.h"

namespace smalti::runtime {

// The arena is seen as cells, and the first kZeroedCells are zero.
using Body = std::function<Status(Context*, int64_t* arena, void** buffers)>;
inline constexpr int64_t kZeroedCells = 8192;

// Runs the Body that is its first buffer; the body sees the other buffers.
inline Kernel BodyKernel() {
  const Main main = [](Context* context, void** buffers, char* arena) {
    return (*static_cast<Body*>(buffers[0]))(
        context, reinterpret_cast<int64_t*>(arena), buffers + 1);
  };
  return {"key", "test", main, kZeroedCells * 16, {{0, kZeroedCells * 8}}};
}

inline std::string Message(const Outcome& outcome) {
  return outcome ? outcome->message : "ok";
}

// Returns the error's message, or "ok".
inline std::string RunKernel(Body body, int64_t workers = 1) {
  std::vector<std::thread> threads;
  CallProfile profile;
  const Outcome outcome = Launch(
      BodyKernel(), {{&body}, {0}}, workers,
      [&](std::function<void()> work) { threads.emplace_back(work); }, profile);
  for (std::thread& thread : threads) thread.join();
  return Message(outcome);
}

inline Status Fork(Context* context, int64_t count,
                   std::function<Status(Context*, int64_t index)> member) {
  const Member call = [](Context* context, void* env, char*, int64_t index) {
    return (*static_cast<decltype(member)*>(env))(context, index);
  };
  return smalti_fork(context, call, &member, count, nullptr, 0);
}

// Waits for `count` and takes it.
inline Status Take(Context* context, int64_t* cell, int64_t count,
                   int64_t who = 0) {
  return smalti_wait(context, cell, count, count, "member {} waits", &who);
}

inline bool Contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_TEST_KERNELS_H_
