// Cuts windows into pieces, and packs the pieces into rounds.

#include "xla_spmd/planner/exchange.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

namespace smalti::spmd {
namespace {

std::vector<Piece> CutPieces(const ExchangeRequest& r) {
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < r.shards; ++i) {
    const int64_t start = i * r.step + r.offset;
    for (const Segment& segment : r.segments) {
      int64_t at = std::max(start, segment.target);
      const int64_t end =
          std::min(start + r.length, segment.target + segment.count);
      while (at < end) {
        const int64_t source = at - segment.target + segment.source;
        const int64_t within = source % r.chunk;
        const int64_t count = std::min(end - at, r.chunk - within);
        const int64_t sender = source / r.chunk * r.copies + i % r.copies;
        pieces.push_back({sender, i, within, at - start, count});
        at += count;
      }
    }
  }
  return pieces;
}

// Puts each piece in the first round where both its shards are free.
void Pack(const std::vector<Piece>& pieces, int64_t shards,
          std::vector<Round>& rounds) {
  const size_t first = rounds.size();
  std::vector<std::vector<bool>> sends, receives;
  for (const Piece& piece : pieces) {
    size_t n = 0;
    while (n < sends.size() &&
           (sends[n][piece.sender] || receives[n][piece.receiver])) {
      ++n;
    }
    if (n == sends.size()) {
      sends.emplace_back(shards);
      receives.emplace_back(shards);
      rounds.emplace_back();
    }
    sends[n][piece.sender] = receives[n][piece.receiver] = true;
    Round& round = rounds[first + n];
    round.pieces.push_back(piece);
    round.width = std::max(round.width, piece.count);
    round.local &= piece.sender == piece.receiver;
  }
}

// Groups the pieces that move by the same distance within their buffers.
std::optional<Exchange> Aligned(const std::vector<Piece>& pieces,
                                int64_t shards) {
  std::map<int64_t, std::vector<Piece>> by_shift;
  for (const Piece& p : pieces) by_shift[p.target - p.source].push_back(p);
  Exchange exchange{{}, /*aligned=*/true};
  for (const auto& [shift, group] : by_shift) {
    Pack(group, shards, exchange.rounds);
  }
  for (Round& round : exchange.rounds) {
    int64_t end = 0;
    round.source = round.pieces[0].source;
    for (const Piece& p : round.pieces) {
      round.source = std::min(round.source, p.source);
      end = std::max(end, p.source + p.count);
    }
    round.width = end - round.source;
    round.target =
        round.source + round.pieces[0].target - round.pieces[0].source;
  }
  std::sort(exchange.rounds.begin(), exchange.rounds.end(),
            [](const Round& a, const Round& b) { return a.target < b.target; });
  int64_t filled = 0;
  for (const Round& round : exchange.rounds) {
    if (round.target < filled) return std::nullopt;
    filled = round.target + round.width;
  }
  return exchange;
}

}  // namespace

Exchange PlanExchange(const ExchangeRequest& request) {
  std::vector<Piece> pieces = CutPieces(request);
  if (auto aligned = Aligned(pieces, request.shards)) return *aligned;

  // A round costs its widest piece, so pieces of like size go together, and
  // those that stay on their shard go apart from the rest.
  std::stable_sort(
      pieces.begin(), pieces.end(),
      [](const Piece& a, const Piece& b) { return a.count > b.count; });
  const auto remote = std::stable_partition(
      pieces.begin(), pieces.end(),
      [](const Piece& p) { return p.sender == p.receiver; });
  Exchange exchange;
  Pack({pieces.begin(), remote}, request.shards, exchange.rounds);
  Pack({remote, pieces.end()}, request.shards, exchange.rounds);
  return exchange;
}

}  // namespace smalti::spmd
