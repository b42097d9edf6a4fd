#include <cfenv>

#include "parallel.h"
#include "threads/waiting.h"
#include "threads/workers.h"

namespace fastsb {

// What one thread keeps while it belongs to a team.
struct TeamSeat {
  Barrier& barrier;
  Sleep sleep{};
};

namespace {

class Region final : public Job {
 public:
  Region(int threads, TeamFunction function, void* body)
      : function_(function), body_(body), clock_(threads) {
    std::fegetenv(&callers_modes_);
  }

  // Rounding and the flushing of denormals are set for each thread. A worker takes the caller's
  // modes, so that a result does not depend on which thread computes it.
  void run(int rank, int size) override {
    const RegionClock::Entry entry = RegionClock::enter();
    std::fenv_t workers_modes;
    if (rank > 0) std::fegetenv(&workers_modes), std::fesetenv(&callers_modes_);
    TeamSeat seat{barrier_};
    function_(body_, Team{rank, size, &seat});
    if (rank > 0) std::fesetenv(&workers_modes);
    clock_.leave(entry, seat.sleep);
  }

 private:
  const TeamFunction function_;
  void* const body_;
  std::fenv_t callers_modes_;
  RegionClock clock_;
  Barrier barrier_;
};

}  // namespace

void wait_for_team(TeamSeat& seat, int size) { seat.barrier.arrive_and_wait(size, &seat.sleep); }

void run_team(int threads, TeamFunction function, void* body) {
  Region region(threads, function, body);
  run_on_workers(threads, region);
}

}  // namespace fastsb
