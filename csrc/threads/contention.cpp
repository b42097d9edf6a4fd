#include "threads/contention.h"

#include <time.h>

#include <algorithm>
#include <chrono>

namespace fastsb {
namespace {

// A longer delay means that a thread waited for a core.
constexpr Nanoseconds kWakingUp = kMillisecond / 2;
// Contention is judged once for this much parallel work.
constexpr Nanoseconds kWindow = 40 * kMillisecond;
constexpr Nanoseconds kFirstPause = 100 * kMillisecond, kLongestPause = 3200 * kMillisecond;

struct History {
  Nanoseconds elapsed = 0, lost = 0, pause = kFirstPause, limited_until = 0;
  int limit = 1;
};
thread_local History history;

// The time for which this thread has run. Windows counts it in ticks of 16 ms, which is too coarse,
// so there only late starts and late wake-ups show that the cores are busy.
Nanoseconds cpu_time() {
#ifdef _WIN32
  return wall_time();
#else
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1000 * kMillisecond + time.tv_nsec;
#endif
}

void raise_to(std::atomic<Nanoseconds>& most, Nanoseconds value) {
  for (Nanoseconds seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {
  }
}

}  // namespace

Nanoseconds wall_time() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Nanoseconds wait_for_core(Nanoseconds delay) { return delay > kWakingUp ? delay : 0; }

int uncontended_threads(int wanted) {
  return wall_time() < history.limited_until ? std::min(wanted, history.limit) : wanted;
}

RegionClock::RegionClock(int threads) : threads_(threads), start_(wall_time()) {}

RegionClock::Entry RegionClock::enter() { return {wall_time(), cpu_time()}; }

void RegionClock::leave(const Entry& entry, const Sleep& sleep) {
  const Nanoseconds now = wall_time(), took = now - entry.wall;
  Nanoseconds lost = wait_for_core(entry.wall - start_) + sleep.overslept;
  if (took > kWakingUp) lost += wait_for_core(took - sleep.total - (cpu_time() - entry.cpu));
  raise_to(lost_, lost), raise_to(last_to_leave_, now);
}

RegionClock::~RegionClock() {
  const Nanoseconds now = wall_time();
  history.elapsed += now - start_, history.lost += lost_ + wait_for_core(now - last_to_leave_);
  if (history.elapsed < kWindow) return;
  if (3 * history.lost > history.elapsed) {
    // Long regions are tried again less often, as each try costs a whole one.
    history.limit = threads_ / 2;
    history.limited_until = now + std::max(history.pause, 2 * history.elapsed);
    history.pause = std::min(2 * history.pause, kLongestPause);
  } else {
    history.pause = std::max(history.pause / 2, kFirstPause);
  }
  history.elapsed = history.lost = 0;
}

}  // namespace fastsb
