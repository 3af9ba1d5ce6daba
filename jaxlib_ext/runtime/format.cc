#include "jaxlib_ext/runtime/format.h"

#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace smalti::runtime {
namespace {

// As Python prints it. Most values were widened from f32, so one that f32 holds
// exactly gets the digits of an f32: 0.1, not 0.10000000149011612.
std::string FormatFloat(int64_t bits) {
  double value;
  std::memcpy(&value, &bits, sizeof(value));
  if (std::isnan(value)) return "nan";
  const double size = std::fabs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  const auto style =
      fixed ? std::chars_format::fixed : std::chars_format::scientific;
  char digits[48];
  const float narrow = static_cast<float>(value);
  char* end = narrow == value
                  ? std::to_chars(digits, std::end(digits), narrow, style).ptr
                  : std::to_chars(digits, std::end(digits), value, style).ptr;
  std::string text(digits, end);
  if (fixed && text.find('.') == std::string::npos) text += ".0";
  return text;
}

// `spec` is what follows the percent sign in printf's format, with no length.
std::string FormatAsPrintf(std::string_view spec, int64_t bits) {
  const auto print = [&](const char* length, auto value) {
    std::string format = "%" + std::string(spec);
    format.insert(format.size() - 1, length);
    std::string text(std::snprintf(nullptr, 0, format.c_str(), value), ' ');
    std::snprintf(text.data(), text.size() + 1, format.c_str(), value);
    return text;
  };
  if (std::strchr("eEfFgG", spec.back()) == nullptr) {
    return print("ll", static_cast<long long>(bits));
  }
  double value;
  std::memcpy(&value, &bits, sizeof(value));
  return print("", std::isnan(value) ? std::fabs(value) : value);
}

}  // namespace

std::string Format(std::string_view format, const int64_t* values) {
  const auto consume = [&](std::string_view prefix) {
    if (format.substr(0, prefix.size()) != prefix) return false;
    format.remove_prefix(prefix.size());
    return true;
  };
  std::string text;
  while (!format.empty()) {
    if (consume("{{")) {
      text += '{';
    } else if (consume("}}")) {
      text += '}';
    } else if (consume("{}")) {
      text += std::to_string(*values++);
    } else if (consume("{u}")) {
      text += std::to_string(static_cast<uint64_t>(*values++));
    } else if (consume("{f}")) {
      text += FormatFloat(*values++);
    } else if (consume("{b}")) {
      text += *values++ ? "True" : "False";
    } else if (consume("{%")) {
      const std::string_view spec = format.substr(0, format.find('}'));
      text += FormatAsPrintf(spec, *values++);
      format.remove_prefix(spec.size() + 1);
    } else {
      text += format.front();
      format.remove_prefix(1);
    }
  }
  return text;
}

}  // namespace smalti::runtime
