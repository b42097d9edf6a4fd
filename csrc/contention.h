// Threads that wait for each other collapse when other work takes their cores: each meeting then
// costs a time slice. So a caller whose team loses much of its time runs a smaller team for a
// while. No result depends on the size of a team.
#pragma once

#include <atomic>
#include <cstdint>

namespace fastsb {

// The threads that the calling thread should use now.
int uncontended_threads(int wanted);

// Measures one parallel region.
class RegionClock {
 public:
  struct Entry {
    std::int64_t wall, cpu, preemptions;
  };

  explicit RegionClock(int threads);
  ~RegionClock();

  // Each thread of the team calls these around its work.
  static Entry enter();
  void leave(const Entry& entry);

 private:
  const int threads_;
  const std::int64_t start_;
  std::atomic<std::int64_t> lost_{0}, last_to_leave_{0};
};

}  // namespace fastsb
