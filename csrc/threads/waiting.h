// How threads wait for each other: they spin briefly, and then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "threads/contention.h"

namespace fastsb {

// A count of events, for which other threads can wait. Whatever a thread wrote before it advanced
// the count is visible to the threads that have waited for that event.
class EventCount {
 public:
  std::uint64_t value() const { return value_; }
  // Returns the new count. Sleepers are woken only when it reaches a multiple of `period`.
  std::uint64_t advance(int period = 1);

  // Returns once the count has passed `seen`. Any time spent asleep is added to `sleep`.
  void wait_past(std::uint64_t seen, Sleep* sleep = nullptr);

 private:
  std::atomic<std::uint64_t> value_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  Nanoseconds woken_at_ = 0;
};

// A meeting point that a team can use any number of times.
class Barrier {
 public:
  // Returns once `size` threads have arrived. Any time spent asleep is added to `sleep`.
  void arrive_and_wait(int size, Sleep* sleep);

 private:
  // One count of all arrivals is enough, so a meeting moves its cache line only twice.
  alignas(64) EventCount arrivals_;
};

}  // namespace fastsb
