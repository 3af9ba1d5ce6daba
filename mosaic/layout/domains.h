// The choices still open to each variable, and who closed the others.

#ifndef SMALTI_MOSAIC_LAYOUT_DOMAINS_H_
#define SMALTI_MOSAIC_LAYOUT_DOMAINS_H_

#include <cstddef>
#include <deque>
#include <vector>

#include "mosaic/layout/network.h"

namespace smalti::layout {

// Keeps arc consistency: a choice stays open only while each neighbour has one
// that is not forbidden with it. The methods that close choices return false,
// and set clash(), when some variable has none left.
class Domains {
 public:
  explicit Domains(const Network& network);

  bool IsOpen(int v, int choice) const { return open_[start_[v] + choice]; }
  int Count(int v) const { return count_[v]; }
  std::vector<int> Open(int v) const;
  const Clash& clash() const { return clash_; }

  bool Prune();
  bool Choose(int v, int choice);

  // Undo(Mark()) reopens what was closed in between.
  size_t Mark() const { return trail_.size(); }
  void Undo(size_t mark);

 private:
  struct Closed {
    int v, choice, culprit;
  };

  void Close(int v, int choice, int culprit);
  bool Propagate(std::deque<int> changed);

  const Network& network_;
  std::vector<int> start_, count_;
  std::vector<bool> open_;
  // The variable whose own demand last narrowed each variable, at any distance.
  std::vector<int> culprit_;
  std::vector<Closed> trail_;
  Clash clash_;
};

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_DOMAINS_H_
