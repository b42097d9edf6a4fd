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
void EventCount::advance() {
  ++value_;
  if (sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  woken_at_ = wall_time();
  wake_.notify_all();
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
  const std::uint64_t meeting = meetings_.value();
  if (++arrived_ < size) return meetings_.wait_past(meeting, sleep);
  arrived_.store(0, std::memory_order_relaxed);
  meetings_.advance();
}

}  // namespace fastsb
