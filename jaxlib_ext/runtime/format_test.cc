#include "jaxlib_ext/runtime/format.h"

#include <cmath>
#include <cstring>

#include "gtest/gtest.h"

namespace smalti::runtime {
namespace {

std::string Float(double value) {
  int64_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return Format("{f}", &bits);
}

TEST(Format, TakesValuesInOrder) {
  const int64_t values[] = {-1, -1, 1, 0};
  EXPECT_EQ(Format("{} {u} {b} {b}", values),
            "-1 18446744073709551615 True False");
}

TEST(Format, BracesTakeNoValue) {
  const int64_t value = 7;
  EXPECT_EQ(Format("{{}} {{{}}} {x} {", &value), "{} {7} {x} {");
}

TEST(Format, PrintfConversions) {
  const int64_t values[] = {-7, 255, 0x3FF8000000000000};
  EXPECT_EQ(Format("{%04d} {%#x} {%6.2f}", values), "-007 0xff   1.50");
}

TEST(Format, FloatsReadAsInPython) {
  EXPECT_EQ(Float(3), "3.0");
  EXPECT_EQ(Float(-0.0), "-0.0");
  EXPECT_EQ(Float(0.1f), "0.1");
  EXPECT_EQ(Float(1.0 / 3), "0.3333333333333333");
  EXPECT_EQ(Float(100000), "100000.0");
  EXPECT_EQ(Float(1e-7), "1e-07");
  EXPECT_EQ(Float(1e300), "1e+300");
  EXPECT_EQ(Float(-INFINITY), "-inf");
  EXPECT_EQ(Float(-NAN), "nan");
}

}  // namespace
}  // namespace smalti::runtime
