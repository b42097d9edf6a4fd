// Thread teams. Every sum is made by one thread in an order fixed by the shapes, so results do not
// depend on the size of the team.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "threads/contention.h"

namespace fastsb {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Part `part` of [0, n) cut into `parts` nearly equal runs.
inline Range split(Index n, Index parts, Index part) {
  return {n * part / parts, n * (part + 1) / parts};
}

struct TeamSeat;
void wait_for_team(TeamSeat& seat, int size);

// One thread's view of its team. A thread that works alone is Team{0, 1}.
struct Team {
  int rank, size;
  TeamSeat* seat = nullptr;

  // This thread's run of [0, n); runs start at multiples of `grain`.
  Range share(Index n, Index grain = 1) const {
    const Range run = split(ceil_div(n, grain), size, rank);
    return {std::min(run.begin * grain, n), std::min(run.end * grain, n)};
  }

  // Returns when every thread of the team has called it, and shows each what the others wrote.
  void barrier() const {
    if (size > 1) wait_for_team(*seat, size);
  }
};

// No more threads than have `grain` of the work each.
inline int useful_threads(int threads, Index work, Index grain) {
  return static_cast<int>(std::clamp<Index>(work / grain, 1, std::max(threads, 1)));
}

using TeamFunction = void (*)(void* body, Team team);
void run_team(int threads, TeamFunction function, void* body);

// Runs body(team) on at most `threads` threads. The body must not throw, so it must not allocate.
// The team stays together until the body returns, however many steps and barriers that takes.
template <class Body>
void parallel(int threads, Body body) {
  if (threads > 1 && (threads = uncontended_threads(threads)) > 1) {
    run_team(threads, [](void* body, Team team) { (*static_cast<Body*>(body))(team); }, &body);
  } else {
    body(Team{0, 1});
  }
}

}  // namespace fastsb
