// Whether more threads speed up a small job depends on how quickly the cores exchange cache lines.
// That differs threefold between machines, and changes as the system moves threads between groups
// of cores. So a caller uses the team that was lately the faster, and now and then tries the other.
// No result depends on the size of a team.
#pragma once

#include "kernels.h"
#include "threads/contention.h"

namespace fastsb {

// Chooses a team for one job, and times the job until it is destroyed.
class TeamTrial {
 public:
  // `work` is the job's number of operations. With two equal sizes there is nothing to try.
  TeamTrial(int smaller, int larger, Index work);
  ~TeamTrial();
  TeamTrial(const TeamTrial&) = delete;

  const int threads;

 private:
  const Index work_;
  const Nanoseconds start_;
};

}  // namespace fastsb
