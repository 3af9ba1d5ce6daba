#include "jaxlib_ext/runtime/rendezvous.h"

#include <algorithm>
#include <ctime>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "jaxlib_ext/runtime/interrupt.h"
#include "jaxlib_ext/runtime/spare_threads.h"

namespace smalti::runtime {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kTick{50};
constexpr milliseconds kAttendancePatience{250};
constexpr size_t kMaxAbandonedRuns = 256;

struct Meeting {
  Meeting(const Kernel& kernel, Attendance* attendance)
      : kernel(kernel), attendance(attendance) {}

  const Kernel& kernel;
  Attendance* attendance;  // Null if the call is collective, and yet to run.
  std::vector<Arrival> arrivals;
  InterruptWatch interrupt;
  milliseconds idle{0};
};

struct Lobby {
  std::mutex mutex;
  // By run and site. That is enough in a loop too, since no device leaves a
  // meeting before it is taken from here.
  std::map<std::pair<int64_t, const void*>, std::shared_ptr<Meeting>> meetings;
  std::deque<std::pair<int64_t, Failure>> abandoned;
  milliseconds patience{20'000};
  bool watched = false;
};

Lobby& TheLobby() {
  static Lobby& lobby = *new Lobby;
  return lobby;
}

// Each device gets a thread, because its callback goes on with its program, and
// may block in one of XLA's collectives until the others get there.
void Dismiss(std::vector<Arrival> arrivals, const Outcome& outcome) {
  for (Arrival& arrival : arrivals) {
    RunOnSpareThread(
        [done = std::move(arrival.done), outcome] { done(outcome); });
  }
}

Outcome RunCollective(const Meeting& meeting) {
  const Arrival& last = meeting.arrivals.back();
  std::vector<const Operands*> devices(last.device_count);
  for (const Arrival& arrival : meeting.arrivals) {
    devices[arrival.device] = &arrival.operands;
  }
  Outcome outcome = LaunchCollective(meeting.kernel, devices);
  if (outcome) {
    for (size_t id = 0; id < devices.size(); ++id) {
      if (devices[id]) continue;
      outcome->message += "\n  device " + std::to_string(id) + " is absent";
    }
    AbandonRun(last.run, *outcome);
  }
  return outcome;
}

void Hold(Meeting& meeting) {
  const Outcome outcome =
      meeting.attendance ? Outcome() : RunCollective(meeting);
  const auto done = std::move(meeting.arrivals.back().done);
  meeting.arrivals.pop_back();
  Dismiss(std::move(meeting.arrivals), outcome);
  done(outcome);
}

// Ends the meetings that are interrupted or out of patience, while any is open.
void Watch() {
  Lobby& lobby = TheLobby();
  while (true) {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(kTick);
    const double busy_ms = 1e3 * (std::clock() - before) / CLOCKS_PER_SEC;
    const bool idle = busy_ms < 0.02 * kTick.count();

    std::unique_lock lock(lobby.mutex);
    if (lobby.meetings.empty()) {
      lobby.watched = false;
      return;
    }
    std::vector<std::pair<int64_t, Failure>> interrupted;
    for (auto it = lobby.meetings.begin(); it != lobby.meetings.end();) {
      Meeting& meeting = *it->second;
      Attendance* attendance = meeting.attendance;
      const bool quiet = attendance ? attendance->running == 0 : idle;
      meeting.idle =
          std::max(meeting.idle + (quiet ? kTick : -kTick), milliseconds{0});
      if (!attendance && meeting.interrupt.fired()) {
        interrupted.emplace_back(it->first.first, Interrupted(meeting.kernel));
      } else if (meeting.idle >=
                 (attendance ? kAttendancePatience : lobby.patience)) {
        if (attendance) attendance->irregular = true;
        RunOnSpareThread([overdue = it->second] { Hold(*overdue); });
        it = lobby.meetings.erase(it);
        continue;
      }
      ++it;
    }
    lock.unlock();
    for (const auto& [run, failure] : interrupted) AbandonRun(run, failure);
  }
}

void Join(const Kernel& kernel, Attendance* attendance, Arrival arrival) {
  Lobby& lobby = TheLobby();
  std::unique_lock lock(lobby.mutex);
  for (const auto& [run, failure] : lobby.abandoned) {
    if (run != arrival.run) continue;
    const Outcome outcome = failure;
    lock.unlock();
    return arrival.done(outcome);
  }
  const std::pair key{arrival.run, arrival.site};
  const size_t device_count = arrival.device_count;
  std::shared_ptr<Meeting>& open = lobby.meetings[key];
  if (!open) open = std::make_shared<Meeting>(kernel, attendance);
  open->arrivals.push_back(std::move(arrival));
  if (open->arrivals.size() < device_count) {
    if (!std::exchange(lobby.watched, true)) RunOnSpareThread(&Watch);
    return;
  }
  const std::shared_ptr<Meeting> full = std::move(open);
  lobby.meetings.erase(key);
  lock.unlock();
  Hold(*full);
}

}  // namespace

void Arrive(const Kernel& kernel, Arrival arrival) {
  Join(kernel, nullptr, std::move(arrival));
}

void AwaitOthers(const Kernel& kernel, Attendance& attendance,
                 Arrival arrival) {
  if (attendance.irregular) return arrival.done(std::nullopt);
  Join(kernel, &attendance, std::move(arrival));
}

void AbandonRun(int64_t run, const Failure& failure) {
  Lobby& lobby = TheLobby();
  std::lock_guard lock(lobby.mutex);
  lobby.abandoned.emplace_back(run, failure);
  if (lobby.abandoned.size() > kMaxAbandonedRuns) lobby.abandoned.pop_front();
  auto it = lobby.meetings.lower_bound({run, nullptr});
  while (it != lobby.meetings.end() && it->first.first == run) {
    Dismiss(std::move(it->second->arrivals), failure);
    it = lobby.meetings.erase(it);
  }
}

void SetRendezvousPatience(milliseconds patience) {
  std::lock_guard lock(TheLobby().mutex);
  TheLobby().patience = patience;
}

}  // namespace smalti::runtime
