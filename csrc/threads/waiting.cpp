#include "threads/waiting.h"

#include <algorithm>

namespace fastsb {
namespace {

// Waking a thread takes tens of microseconds, which is little beside a wait of this length.
constexpr Nanoseconds kLongestSpin = kMillisecond / 2;
constexpr int kSpinsPerClockReading = 64;

// Tells the processor that this thread is spinning.
void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

}  // namespace

// A waiter raises sleepers_ and then reads value_, and this function does the reverse. All four
// accesses are sequentially consistent, so at least one of the two threads sees the other.
std::uint64_t EventCount::advance(int period) {
  const std::uint64_t count = ++value_;
  if (sleepers_ == 0 || count % period != 0) return count;
  const std::lock_guard lock(mutex_);
  woken_at_ = wall_time();
  wake_.notify_all();
  return count;
}

void EventCount::wait_past(std::uint64_t seen, Sleep* sleep) {
  Nanoseconds start = 0, now = 0;
  do {
    for (int spin = 0; spin < kSpinsPerClockReading; ++spin) {
      if (value_ > seen) return;
      relax();
    }
    now = wall_time();
    if (start == 0) start = now;
  } while (now - start < kLongestSpin);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return value_ > seen; });
  --sleepers_;
  if (!sleep) return;
  const Nanoseconds end = wall_time();
  sleep->total += end - now;
  sleep->overslept += wait_for_core(end - std::max(woken_at_, now));
}

void Barrier::arrive_and_wait(int size, Sleep* sleep) {
  const std::uint64_t arrival = arrivals_.advance(size), position = arrival % size;
  if (position != 0) arrivals_.wait_past(arrival - position + size - 1, sleep);
}

}  // namespace fastsb
