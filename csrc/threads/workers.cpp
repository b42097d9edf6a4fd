#include "threads/workers.h"

#include <memory>
#include <thread>

#include "threads/waiting.h"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace fastsb {
namespace {

// The kernels' own workers. A caller takes idle ones for the length of a job, so there are never
// more than were once busy at the same time. They and their pool are never destroyed: a process
// can exit while they sleep, or while another of its threads is still inside a kernel.
class Pool {
 public:
  void run(int threads, Job& job) {
    Worker* team = nullptr;
    int size = 1;
    for (Worker* worker; size < threads && (worker = take()); ++size) {
      worker->rank = size;
      worker->next = team;
      team = worker;
    }
    for (Worker* worker = team; worker; worker = worker->next) {
      worker->job = &job;
      worker->size = size;
      worker->started.advance();
    }
    job.run(0, size);
    // The workers return in reverse order, so each has the same rank and warm caches next time.
    while (Worker* worker = team) {
      worker->finished.wait_past(worker->started.value() - 1);
      team = worker->next;
      const std::lock_guard lock(mutex_);
      worker->next = idle_;
      idle_ = worker;
    }
  }

 private:
  struct alignas(64) Worker {
    Job* job = nullptr;
    int rank = 0, size = 0;
    EventCount started, finished;
    Worker* next = nullptr;  // This links the list of idle workers, or that of a team.

    void serve() {
      for (std::uint64_t jobs = 0;; ++jobs) {
        started.wait_past(jobs);
        job->run(rank, size);
        finished.advance();
      }
    }
  };

  // Returns an idle or a new worker, or null if the system refuses another thread.
  Worker* take() {
    const std::lock_guard lock(mutex_);
    if (Worker* worker = idle_) {
      idle_ = worker->next;
      return worker;
    }
    try {
      auto worker = std::make_unique<Worker>();
      std::thread(&Worker::serve, worker.get()).detach();
      return worker.release();
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  std::mutex mutex_;
  Worker* idle_ = nullptr;
};

// The functions that a compiler calls for `#pragma omp parallel num_threads(n)`. GCC's runtime has
// GOMP_parallel. Those of LLVM and Intel have the __kmpc functions, and on Windows only these.
struct OpenMP {
  struct SourceLocation {
    std::int32_t reserved = 0, flags = 2, unused[2] = {};  // The value 2 marks a call from C.
    const char* text = ";fastsb;parallel;0;0;;";
  };
  using Microtask = void (*)(std::int32_t*, std::int32_t*, void*);

  int (*get_thread_num)();
  int (*get_num_threads)();
  int (*pause_resource_all)(int);
  void (*gomp_parallel)(void (*)(void*), void*, unsigned, unsigned);
  std::int32_t (*global_thread_num)(SourceLocation*);
  void (*push_num_threads)(SourceLocation*, std::int32_t, std::int32_t);
  void (*fork_call)(SourceLocation*, std::int32_t, Microtask, ...);

  bool has_kmpc() const { return global_thread_num && push_num_threads && fork_call; }
};

Pool* pool = new Pool;
OpenMP openmp{};

// The runtime may grant fewer threads than were asked for, so each thread asks it for the size.
void run_borrowed(void* job) {
  static_cast<Job*>(job)->run(openmp.get_thread_num(), openmp.get_num_threads());
}

#ifndef _WIN32
// Only the thread that forks exists in the child, where GCC's runtime would wait for ever for that
// thread's workers. A pause dismisses them first, and both processes start new ones when they need
// them. With another runtime, or one that cannot pause, the child uses the kernels' own workers.
thread_local bool paused_for_fork = false;

void before_fork() {
  constexpr int kSoftPause = 1;
  paused_for_fork =
      !openmp.has_kmpc() && openmp.pause_resource_all && openmp.pause_resource_all(kSoftPause) == 0;
}

void after_fork_in_child() {
  new (pool) Pool;  // The old pool lists workers that are gone, and its mutex may be held.
  if (!paused_for_fork) openmp = {};
}

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork(before_fork, nullptr, after_fork_in_child);
#endif

}  // namespace

void run_on_workers(int threads, Job& job) {
  if (!workers_are_borrowed()) return pool->run(threads, job);
  if (!openmp.has_kmpc()) return openmp.gomp_parallel(run_borrowed, &job, threads, 0);
  static OpenMP::SourceLocation location;
  const OpenMP::Microtask task = [](std::int32_t*, std::int32_t*, void* job) { run_borrowed(job); };
  openmp.push_num_threads(&location, openmp.global_thread_num(&location), threads);
  openmp.fork_call(&location, 1, task, static_cast<void*>(&job));
}

void borrow_workers(const std::function<std::uintptr_t(const std::string&)>& address_of) {
  const auto find = [&](auto*& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address_of(name));
  };
  find(openmp.get_thread_num, "omp_get_thread_num");
  find(openmp.get_num_threads, "omp_get_num_threads");
  find(openmp.pause_resource_all, "omp_pause_resource_all");
  find(openmp.gomp_parallel, "GOMP_parallel");
  find(openmp.global_thread_num, "__kmpc_global_thread_num");
  find(openmp.push_num_threads, "__kmpc_push_num_threads");
  find(openmp.fork_call, "__kmpc_fork_call");
}

bool workers_are_borrowed() {
  return openmp.get_thread_num && openmp.get_num_threads &&
         (openmp.gomp_parallel || openmp.has_kmpc());
}

}  // namespace fastsb
