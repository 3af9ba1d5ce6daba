// A minimal C++ test framework with GoogleTest's spelling, and its main().
//
// GoogleTest itself would be a source download, and this build makes none.
// Include this header in exactly one file of a test binary. The first argument
// of the binary (or Bazel's --test_filter) selects tests by substring.

#ifndef SMALTI_TOOLS_TESTING_H_
#define SMALTI_TOOLS_TESTING_H_

#include <cmath>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <functional>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace smalti::testing {

struct Test {
  std::string name;
  void (*body)();
};

inline std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

inline bool Register(const char* name, void (*body)()) {
  Tests().push_back({name, body});
  return true;
}

// Failed expectations so far. Check from the test's own thread only.
inline int failures = 0;

template <typename T, typename = void>
inline constexpr bool kStreamable = false;
template <typename T>
inline constexpr bool
    kStreamable<T, std::void_t<decltype(std::declval<std::ostream&>()
                                        << std::declval<const T&>())>> = true;

template <typename T, typename = void>
inline constexpr bool kIterable = false;
template <typename T>
inline constexpr bool
    kIterable<T, std::void_t<decltype(std::begin(std::declval<const T&>()))>> =
        true;

template <typename T>
std::string Show(const T& value) {
  std::ostringstream out;
  if constexpr (kStreamable<T>) {
    out << std::boolalpha << value;
  } else if constexpr (std::is_enum_v<T>) {
    out << static_cast<long long>(value);
  } else if constexpr (kIterable<T>) {
    const char* separator = "";
    out << '[';
    for (const auto& item : value) {
      out << std::exchange(separator, ", ") << Show(item);
    }
    out << ']';
  } else {
    out << "<unprintable>";
  }
  return out.str();
}

// The outcome of one check: empty if it held, else what went wrong.
using Problem = std::string;

template <typename A, typename B, typename Relation>
Problem Compare(const char* text, const A& a, const B& b, Relation holds) {
  if (holds(a, b)) return {};
  return Problem(text) + "\n  left:  " + Show(a) + "\n  right: " + Show(b);
}

template <typename Exception, typename Body>
Problem Throws(const char* text, Body body) {
  try {
    body();
  } catch (const Exception&) {
    return {};
  }
  return text;
}

// Collects what the test streams after a failed check.
struct Note {
  template <typename T>
  Note& operator<<(const T& value) {
    text += Show(value);
    return *this;
  }
  std::string text;
};

// `Failure{...} = Note() << ...` has type void, so that ASSERT can return it.
struct Failure {
  void operator=(const Note& note) const {
    ++failures;
    std::cout << file << ':' << line << ": expected " << problem << '\n';
    if (!note.text.empty()) std::cout << "  " << note.text << '\n';
  }
  const char* file;
  int line;
  const Problem& problem;
};

inline bool Run(const Test& test) {
  const int before = failures;
  try {
    test.body();
  } catch (const std::exception& e) {
    ++failures;
    std::cout << "uncaught exception: " << e.what() << '\n';
  }
  const bool ok = failures == before;
  std::cout << (ok ? "[   OK   ] " : "[ FAILED ] ") << test.name << std::endl;
  return ok;
}

inline int RunAll(const std::string& filter) {
  int passed = 0, failed = 0;
  std::string cases;
  for (const Test& test : Tests()) {
    if (test.name.find(filter) == std::string::npos) continue;
    const bool ok = Run(test);
    ++(ok ? passed : failed);
    cases += "<testcase name=\"" + test.name + "\">" +
             (ok ? "" : "<failure/>") + "</testcase>\n";
  }
  if (const char* path = std::getenv("XML_OUTPUT_FILE")) {
    std::ofstream(path) << "<testsuites><testsuite>\n"
                        << cases << "</testsuite></testsuites>\n";
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed > 0 || (passed == 0 && filter.empty());
}

}  // namespace smalti::testing

#define TEST(suite, name)                                                   \
  static void suite##_##name##_Test();                                      \
  [[maybe_unused]] static const bool suite##_##name##_registered =          \
      ::smalti::testing::Register(#suite "." #name, suite##_##name##_Test); \
  static void suite##_##name##_Test()

// The switch keeps a caller's `else` from binding to the `if` here.
#define SMALTI_CHECK_(on_failure, ...)                                     \
  switch (0)                                                               \
  default:                                                                 \
    if (const ::smalti::testing::Problem problem_ = (__VA_ARGS__);         \
        problem_.empty()) {                                                \
    } else                                                                 \
      on_failure::smalti::testing::Failure{__FILE__, __LINE__, problem_} = \
          ::smalti::testing::Note()

#define SMALTI_TRUTH_(on_failure, text, ...) \
  SMALTI_CHECK_(on_failure, (__VA_ARGS__) ? "" : text)

#define SMALTI_COMPARE_(on_failure, op, relation, a, ...)                 \
  SMALTI_CHECK_(on_failure,                                               \
                ::smalti::testing::Compare(#a " " op " " #__VA_ARGS__, a, \
                                           __VA_ARGS__, std::relation<>()))

#define EXPECT_TRUE(...) SMALTI_TRUTH_(, #__VA_ARGS__, __VA_ARGS__)
#define EXPECT_FALSE(...) SMALTI_TRUTH_(, "not " #__VA_ARGS__, !(__VA_ARGS__))
#define EXPECT_EQ(a, ...) SMALTI_COMPARE_(, "==", equal_to, (a), __VA_ARGS__)
#define EXPECT_NE(a, ...) \
  SMALTI_COMPARE_(, "!=", not_equal_to, (a), __VA_ARGS__)
#define EXPECT_LT(a, ...) SMALTI_COMPARE_(, "<", less, (a), __VA_ARGS__)
#define EXPECT_LE(a, ...) SMALTI_COMPARE_(, "<=", less_equal, (a), __VA_ARGS__)
#define EXPECT_GT(a, ...) SMALTI_COMPARE_(, ">", greater, (a), __VA_ARGS__)
#define EXPECT_GE(a, ...) \
  SMALTI_COMPARE_(, ">=", greater_equal, (a), __VA_ARGS__)
#define EXPECT_NEAR(a, b, tolerance) EXPECT_LE(std::abs((a) - (b)), tolerance)
#define EXPECT_THROW(statement, exception)              \
  SMALTI_CHECK_(, ::smalti::testing::Throws<exception>( \
                      #statement " to throw " #exception, [&] { statement; }))

// An ASSERT also leaves the current function.
#define ASSERT_TRUE(...) SMALTI_TRUTH_(return, #__VA_ARGS__, __VA_ARGS__)
#define ASSERT_FALSE(...) \
  SMALTI_TRUTH_(return, "not " #__VA_ARGS__, !(__VA_ARGS__))
#define ASSERT_EQ(a, ...) \
  SMALTI_COMPARE_(return, "==", equal_to, (a), __VA_ARGS__)

int main(int argc, char** argv) {
  const char* filter = argc > 1 ? argv[1] : std::getenv("TESTBRIDGE_TEST_ONLY");
  return ::smalti::testing::RunAll(filter ? filter : "");
}

#endif  // SMALTI_TOOLS_TESTING_H_
