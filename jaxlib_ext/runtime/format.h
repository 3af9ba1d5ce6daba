// Expands the formats of kernels' messages; abi.h gives their syntax.

#ifndef JAXLIB_EXT_RUNTIME_FORMAT_H_
#define JAXLIB_EXT_RUNTIME_FORMAT_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace smalti::runtime {

std::string Format(std::string_view format, const int64_t* values);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_FORMAT_H_
