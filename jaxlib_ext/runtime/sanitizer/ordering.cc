#include "jaxlib_ext/runtime/sanitizer/ordering.h"

#include <algorithm>
#include <utility>

namespace smalti::runtime::sanitizer {
namespace {

void Merge(Clock& into, const Clock& from) {
  if (into.size() < from.size()) into.resize(from.size());
  for (size_t i = 0; i < from.size(); ++i) into[i] = std::max(into[i], from[i]);
}

bool Includes(const Clock& clock, Epoch epoch) {
  return static_cast<size_t>(epoch.actor) < clock.size() &&
         clock[epoch.actor] >= epoch.time;
}

}  // namespace

Actor Ordering::Start(std::optional<Actor> parent) {
  // A number may be taken over only by one who comes after its last holder.
  const auto free = std::find_if(
      retired_.rbegin(), retired_.rend(),
      [&](Actor old) { return parent && IsAfter(*parent, Now(old)); });
  Actor actor = clocks_.size();
  if (free == retired_.rend()) {
    clocks_.emplace_back(actor + 1);
  } else {
    actor = *free;
    retired_.erase(std::next(free).base());
    for (auto& [cell, semaphore] : semaphores_) semaphore.seen.erase(actor);
  }
  if (parent) Merge(clocks_[actor], clocks_[*parent]);
  ++clocks_[actor][actor];
  return actor;
}

void Ordering::Join(Actor parent, const std::vector<Actor>& members) {
  for (Actor member : members) Merge(clocks_[parent], clocks_[member]);
  retired_.insert(retired_.end(), members.begin(), members.end());
  ++clocks_[parent][parent];
}

bool Ordering::IsAfter(Actor actor, Epoch epoch) const {
  return Includes(clocks_[actor], epoch);
}

bool Ordering::IsAfterAny(Actor actor, const std::vector<Epoch>& epochs) const {
  return std::any_of(epochs.begin(), epochs.end(),
                     [&](Epoch epoch) { return IsAfter(actor, epoch); });
}

void Ordering::PassThrough(Actor actor, Clock& meeting) {
  Merge(clocks_[actor], meeting);
  meeting = clocks_[actor];
  ++clocks_[actor][actor];
}

void Ordering::Send(Actor actor, int64_t cell, Signal signal) {
  Semaphore& semaphore = semaphores_[cell];
  if (signal.amount < 0) {
    semaphore.consumed -= signal.amount;
    return;
  }
  if (signal.amount == 0 && !signal.copy) return;
  semaphore.signalled += signal.amount;
  semaphore.pending.push_back(
      {std::move(signal), semaphore.signalled, clocks_[actor]});
  ++clocks_[actor][actor];
}

void Ordering::Receive(Actor actor, int64_t cell, int64_t at_least,
                       int64_t decrement) {
  Semaphore& semaphore = semaphores_[cell];
  auto& pending = semaphore.pending;
  const int64_t reached = semaphore.consumed + at_least;
  int64_t& seen = semaphore.seen[actor];
  Merge(clocks_[actor], semaphore.past);
  auto next = std::partition_point(
      pending.begin(), pending.end(),
      [&](const Pending& earlier) { return earlier.end < seen; });
  for (; next != pending.end(); ++next) {
    const Signal& signal = next->signal;
    const bool whole = next->end <= reached;
    if (!whole && next->end - signal.amount >= reached) break;
    Merge(clocks_[actor], next->clock);
    if (!whole || !signal.copy) continue;
    auto& waits = signal.written ? signal.copy->written : signal.copy->read;
    if (!IsAfterAny(actor, waits)) waits.push_back(Now(actor));
    if (signal.copy->queue && signal.copy->queue != cell) {
      Receive(actor, signal.copy->queue, signal.copy->place, 0);
    }
  }
  seen = std::max(seen, std::min(reached, semaphore.signalled));
  if (reached > semaphore.greatest_awaited) {
    semaphore.greatest_awaited = reached;
    semaphore.greatest_waits.clear();
  }
  if (reached == semaphore.greatest_awaited &&
      !IsAfterAny(actor, semaphore.greatest_waits)) {
    semaphore.greatest_waits.push_back(Now(actor));
  }
  semaphore.consumed += decrement;
  while (!pending.empty() && pending.front().end <= semaphore.consumed) {
    Merge(semaphore.past, pending.front().clock);
    pending.pop_front();
  }
}

const Site* Ordering::MissedPhase(int64_t cell, int64_t period) const {
  const Semaphore& barrier = semaphores_.at(cell);
  const int64_t phase_start = barrier.signalled - period;
  if (barrier.signalled % period || phase_start <= 0) return nullptr;
  const bool awaited = barrier.greatest_awaited == phase_start;
  auto arrival = barrier.pending.rbegin();
  for (; arrival != barrier.pending.rend(); ++arrival) {
    if (arrival->end <= phase_start) return &arrival->signal.site;
    for (Epoch wait : barrier.greatest_waits) {
      if (awaited && Includes(arrival->clock, wait)) return nullptr;
    }
  }
  return nullptr;
}

void Ordering::Enqueue(Actor actor, const std::shared_ptr<Copy>& copy) {
  Send(actor, copy->queue, {1, {}, false, copy, true});
  copy->place = semaphores_[copy->queue].signalled;
}

void Ordering::Drain(Actor actor, int64_t queue, int64_t left_in_flight) {
  Receive(actor, queue, semaphores_[queue].signalled - left_in_flight, 0);
}

void Ordering::Reset(int64_t begin, int64_t end) {
  semaphores_.erase(semaphores_.lower_bound(begin),
                    semaphores_.lower_bound(end));
}

std::optional<std::string> Ordering::Leftover() const {
  for (const auto& [cell, semaphore] : semaphores_) {
    const int64_t count = semaphore.signalled - semaphore.consumed;
    if (count <= 0 || semaphore.pending.empty()) continue;
    const Signal& signal = semaphore.pending.back().signal;
    if (!signal.must_be_consumed) continue;
    return "a semaphore is left nonzero: it holds " + std::to_string(count) +
           " when the kernel ends. The last to add to it was " +
           signal.site.Text() +
           (signal.copy ? ". Wait for every copy that is started, with refs "
                          "of the same size, before the kernel ends."
                        : ". Make the waits add up to the signals.");
  }
  return std::nullopt;
}

}  // namespace smalti::runtime::sanitizer
