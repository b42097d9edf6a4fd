// Where the threads of a team come from.
//
// An idle worker spins for a while, because the next call usually follows soon. Two pools on the
// same cores would therefore take the cores from each other whenever torch's operations alternate
// with the kernels. So a team borrows the workers of torch's OpenMP runtime, which needs no support
// from the compiler. Where there is no such runtime, the kernels start workers of their own.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace fastsb {

// The work of one team. `run` must not throw.
class Job {
 public:
  virtual void run(int rank, int size) = 0;

 protected:
  ~Job() = default;
};

// Runs the job on at most `threads` threads at once, of which the caller has rank 0, and returns
// when all have finished. Several threads may call this at the same time.
void run_on_workers(int threads, Job& job);

// Makes teams borrow the workers of an OpenMP runtime. `address_of` returns the address of the
// runtime's function with a given name, or 0. If a function that teams need is missing, they use
// the kernels' own workers. No kernel may be running during this call.
void borrow_workers(const std::function<std::uintptr_t(const std::string&)>& address_of);

bool workers_are_borrowed();

}  // namespace fastsb
