// The exchange of intervals: how each shard of a dimension comes by the window
// that it needs.
//
// Slicing, padding, concatenation, reversal, rolls, reshapes, halos and changes
// of shard size are all this. Seven elements over three shards, to be shifted
// right by two:
//
//   has     [a b c] [d e f] [g . .]
//   needs   [. . a] [b c d] [e f g]
//   round 1  the last two of each shard go to the next shard
//   round 2  the first of each shard stays, and moves to the end

#ifndef SMALTI_XLA_SPMD_PLANNER_EXCHANGE_H_
#define SMALTI_XLA_SPMD_PLANNER_EXCHANGE_H_

#include <cstdint>
#include <tuple>
#include <vector>

namespace smalti::spmd {

// `count` elements from `source` on, as seen from `target` on.
struct Segment {
  int64_t source;
  int64_t target;
  int64_t count;

  bool operator<(const Segment& other) const {
    return std::tie(source, target, count) <
           std::tie(other.source, other.target, other.count);
  }
};

struct ExchangeRequest {
  int64_t shards = 1;
  // Shard i has the `chunk` elements from `i / copies * chunk` on.
  int64_t copies = 1;
  int64_t chunk = 0;
  // It needs the `length` elements from `i * step + offset` on, of the array
  // that `segments` make up.
  int64_t step = 0;
  int64_t offset = 0;
  int64_t length = 0;
  std::vector<Segment> segments;

  auto Key() const {
    return std::tie(shards, copies, chunk, step, offset, length, segments);
  }
  bool operator<(const ExchangeRequest& other) const {
    return Key() < other.Key();
  }
};

// `count` elements from `source` in the sender's buffer to `target` in the
// receiver's.
struct Piece {
  int64_t sender;
  int64_t receiver;
  int64_t source;
  int64_t target;
  int64_t count;
};

// Pieces that move together: no shard sends two or receives two.
struct Round {
  std::vector<Piece> pieces;
  // How many elements each shard sends.
  int64_t width = 0;
  // No piece leaves its shard.
  bool local = true;
  // In an aligned exchange, every shard sends from `source` to `target`.
  int64_t source = 0;
  int64_t target = 0;
};

struct Exchange {
  std::vector<Round> rounds;
  // The rounds fill disjoint intervals, the same on every shard, from left to
  // right: the window is their concatenation. Halos are like this.
  bool aligned = false;
};

// Elements of a window that no segment covers are left unspecified.
Exchange PlanExchange(const ExchangeRequest& request);

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_EXCHANGE_H_
