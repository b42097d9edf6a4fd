// Thread teams. Every sum is made by one thread in an order fixed by the shapes, so results do not
// depend on the size of the team.
#pragma once

#include <algorithm>

#include "contention.h"
#include "kernels.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastsb {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Part `part` of [0, n) cut into `parts` nearly equal runs.
inline Range split(Index n, Index parts, Index part) {
  return {n * part / parts, n * (part + 1) / parts};
}

struct Team {
  int rank, size;

  // This thread's run of [0, n); runs start at multiples of `grain`.
  Range share(Index n, Index grain = 1) const {
    const Range run = split(ceil_div(n, grain), size, rank);
    return {std::min(run.begin * grain, n), std::min(run.end * grain, n)};
  }

  void barrier() const {
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// No more threads than have `grain` of the work each.
inline int useful_threads(int threads, Index work, Index grain) {
  return static_cast<int>(std::clamp<Index>(work / grain, 1, std::max(threads, 1)));
}

// Runs body(team) on at most `threads` threads. The body must not throw, so it must not allocate.
template <class Body>
void parallel([[maybe_unused]] int threads, Body body) {
#ifdef _OPENMP
  if (threads > 1 && (threads = uncontended_threads(threads)) > 1) {
    RegionClock clock(threads);
#pragma omp parallel num_threads(threads)
    {
      const RegionClock::Entry entry = RegionClock::enter();
      body(Team{omp_get_thread_num(), omp_get_num_threads()});
      clock.leave(entry);
    }
    return;
  }
#endif
  body(Team{0, 1});
}

}  // namespace fastsb
