#include "jaxlib_ext/runtime/write_log.h"

#include <string>

#include "gtest/gtest.h"

namespace smalti::runtime {
namespace {

TEST(WriteLogTest, FillsWhatNoWorkerWrote) {
  std::string memory(16, '.');
  WriteLogs logs;
  for (int worker = 0; worker < 2; ++worker) {
    WriteLog log;
    log.FillLater({&memory[2], 12, "ab", 2});
    log.Add(&memory[2 * worker], 2, 2, 8);
    log.Add(&memory[2 * worker], 2, 1, 0);  // A worker may write a place again.
    logs.Add(log);
  }
  EXPECT_TRUE(logs.Finish());
  EXPECT_EQ(memory, "....abab....ab..");
}

TEST(WriteLogTest, SeesOneByteInCommonAmongManyRuns) {
  std::string memory(1 << 20, '.');
  for (const int length : {2, 3}) {
    WriteLog even, odd;
    even.Add(&memory[0], 2, 1 << 18, 4);
    odd.Add(&memory[memory.size() - 2], 2, 1 << 18, -4);
    odd.Add(&memory[402], length, 1, 0);
    WriteLogs logs;
    logs.Add(even);
    logs.Add(odd);
    EXPECT_EQ(logs.Finish(), length == 2);
  }
}

}  // namespace
}  // namespace smalti::runtime
