#include "threads/trial.h"

namespace fastsb {
namespace {

// The leader and the challenger take turns of these lengths.
constexpr Nanoseconds kLeadersTurn = 32 * kMillisecond, kChallengersTurn = kMillisecond;
// The first jobs of a turn wake threads and move data between caches, so they are not timed.
constexpr int kUntimedJobs = 2, kFewestJobs = 6;

struct Contest {
  bool larger_leads = true, challenging = false;
  double leaders_cost = 0;  // This is the time for each operation in the leader's last turn.
  int jobs = 0;
  Nanoseconds elapsed = 0;
  double work = 0;
};
thread_local Contest contest;

}  // namespace

TeamTrial::TeamTrial(int smaller, int larger, Index work)
    : threads(smaller < larger && contest.larger_leads == contest.challenging ? smaller : larger),
      work_(smaller < larger ? work : 0),
      start_(work_ ? wall_time() : 0) {}

TeamTrial::~TeamTrial() {
  if (work_ == 0 || ++contest.jobs <= kUntimedJobs) return;
  contest.elapsed += wall_time() - start_, contest.work += work_;
  const Nanoseconds turn = contest.challenging ? kChallengersTurn : kLeadersTurn;
  if (contest.elapsed < turn || contest.jobs < kFewestJobs) return;
  const double cost = contest.elapsed / contest.work;
  const bool overtakes = contest.challenging && cost < contest.leaders_cost;
  contest = {contest.larger_leads != overtakes, !contest.challenging, cost};
}

}  // namespace fastsb
