// Exercises the thread teams without Python, so that ThreadSanitizer can watch every thread.
#include <cfenv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "parallel.h"

namespace {

using fastsb::Team;

void require(bool condition, const char* failure) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", failure);
  std::_Exit(1);
}

// Unlike `parallel`, this keeps the whole team however busy the cores are.
template <class Body>
void with_team(int threads, Body body) {
  fastsb::run_team(
      threads, [](void* body, Team team) { (*static_cast<Body*>(body))(team); }, &body);
}

// In each step every thread writes its own cell, and then reads those of the whole team.
void exchange(int threads, int steps) {
  std::vector<int> cells(threads), sums(threads);
  with_team(threads, [&](Team team) {
    require(team.size == threads, "a team lacks threads");
    for (int step = 1; step <= steps; ++step) {
      // A late thread sends the others to sleep.
      if (step % 16 == team.rank) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      cells[team.rank] = step;
      team.barrier();
      for (int cell : cells) sums[team.rank] += cell;
      team.barrier();
    }
  });
  for (int sum : sums)
    require(sum == threads * steps * (steps + 1) / 2, "a barrier let a thread by");
}

void workers_round_as_the_caller_does() {
  for (int mode : {FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    with_team(3, [&](Team) { require(std::fegetround() == mode, "a worker rounds differently"); });
  }
}

}  // namespace

int main() {
  exchange(2, 200);
  workers_round_as_the_caller_does();
  for (int round = 0; round < 4; ++round) {
    std::vector<std::thread> callers;
    for (int threads = 2; threads <= 4; ++threads) {
      callers.emplace_back([threads] {
        for (int steps = 0; steps < 8; ++steps) exchange(threads, steps);
      });
    }
    for (std::thread& caller : callers) caller.join();
  }
  for (int call = 0; call < 2000; ++call) fastsb::parallel(2, [](Team team) { team.barrier(); });
  std::puts("The teams work.");
}
