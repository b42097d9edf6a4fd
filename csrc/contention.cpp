#include "contention.h"

#include <sys/resource.h>
#include <time.h>

#include <algorithm>

namespace fastsb {
namespace {

using Nanoseconds = std::int64_t;
constexpr Nanoseconds kMillisecond = 1'000'000;
constexpr Nanoseconds kWakingUp = kMillisecond / 2;  // a longer delay is a wait for a core
constexpr Nanoseconds kWindow = 40 * kMillisecond;   // of parallel work, for each verdict
constexpr Nanoseconds kFirstPause = 100 * kMillisecond, kLongestPause = 3200 * kMillisecond;

struct History {
  Nanoseconds elapsed = 0, lost = 0, pause = kFirstPause, limited_until = 0;
  int limit = 1;
};
thread_local History history;

Nanoseconds read(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000 * kMillisecond + time.tv_nsec;
}

// A thread that sleeps at a barrier is off its core too, but of its own accord.
std::int64_t preemptions() {
#ifdef RUSAGE_THREAD
  rusage usage;
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
#else
  return 0;
#endif
}

Nanoseconds waited(Nanoseconds delay) { return delay > kWakingUp ? delay : 0; }

void raise_to(std::atomic<Nanoseconds>& most, Nanoseconds value) {
  for (Nanoseconds seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {
  }
}

}  // namespace

int uncontended_threads(int wanted) {
  return read(CLOCK_MONOTONIC) < history.limited_until ? std::min(wanted, history.limit) : wanted;
}

RegionClock::RegionClock(int threads) : threads_(threads), start_(read(CLOCK_MONOTONIC)) {}

RegionClock::Entry RegionClock::enter() {
  return {read(CLOCK_MONOTONIC), read(CLOCK_THREAD_CPUTIME_ID), preemptions()};
}

void RegionClock::leave(const Entry& entry) {
  const Nanoseconds now = read(CLOCK_MONOTONIC), took = now - entry.wall;
  Nanoseconds lost = waited(entry.wall - start_);
  if (took > kWakingUp && preemptions() > entry.preemptions) {
    lost += took - (read(CLOCK_THREAD_CPUTIME_ID) - entry.cpu);
  }
  raise_to(lost_, lost), raise_to(last_to_leave_, now);
}

RegionClock::~RegionClock() {
  const Nanoseconds now = read(CLOCK_MONOTONIC);
  history.elapsed += now - start_, history.lost += lost_ + waited(now - last_to_leave_);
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
