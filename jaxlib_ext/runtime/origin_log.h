// Where a kernel has made NaNs or infinities, while they are being traced.

#ifndef JAXLIB_EXT_RUNTIME_ORIGIN_LOG_H_
#define JAXLIB_EXT_RUNTIME_ORIGIN_LOG_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace smalti::runtime {

// Numbers the elements of the tiles that it is told of, downwards, so that the
// greatest of several numbers is that of the element which was made first.
class OriginLog {
 public:
  // Returns the number of the tile's first element.
  int64_t Add(std::string place, std::vector<int64_t> shape);

  // The place and index of the element with this number. Empty for zero.
  std::string Describe(int64_t number) const;

 private:
  struct Tile {
    std::string place;
    std::vector<int64_t> shape;
  };

  std::map<int64_t, Tile> tiles_;  // By the number of the first element.
  int64_t next_ = INT64_MAX;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_ORIGIN_LOG_H_
