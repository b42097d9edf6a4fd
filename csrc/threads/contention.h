// Threads that wait for each other collapse when other work takes their cores: each meeting then
// costs a time slice. So a caller whose team loses much of its time runs a smaller team for a
// while. No result depends on the size of a team.
#pragma once

#include <atomic>
#include <cstdint>

namespace fastsb {

using Nanoseconds = std::int64_t;
constexpr Nanoseconds kMillisecond = 1'000'000;

Nanoseconds wall_time();

// Returns a thread's delay in starting to run if it is too long for a mere wake-up, and else 0.
Nanoseconds wait_for_core(Nanoseconds delay);

// Returns the threads that the calling thread should use now.
int uncontended_threads(int wanted);

// The time that a thread has spent off its core at barriers: in all, and waiting for a core after
// it had been woken. Only the second is lost to other work.
struct Sleep {
  Nanoseconds total = 0, overslept = 0;
};

// Measures one parallel region.
class RegionClock {
 public:
  struct Entry {
    Nanoseconds wall, cpu;
  };

  explicit RegionClock(int threads);
  ~RegionClock();

  // Each thread of the team calls these around its work.
  static Entry enter();
  void leave(const Entry& entry, const Sleep& sleep);

 private:
  const int threads_;
  const Nanoseconds start_;
  std::atomic<Nanoseconds> lost_{0}, last_to_leave_{0};
};

}  // namespace fastsb
