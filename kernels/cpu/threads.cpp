#include "threads.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <exception>
#include <thread>

namespace mixpass {
namespace {

using Job = std::function<void(Index)>;  // takes the worker's number, and does not throw

Index thread_count() {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return threads;
}

// Unlike at::parallel_for, this is compiled into torch: it needs no OpenMP flag, and cannot start a second pool.
void fork_and_join(Index workers, const Job& job) {
  const auto call = [](int64_t first, int64_t, void* context) { (*static_cast<const Job*>(context))(first); };
  torch_parallel_for(0, workers, 1, call, const_cast<Job*>(&job));
}

// One iteration of a busy wait. A long wait gives way, in case the awaited thread needs this core.
void relax(Index& spins) {
  if (++spins % 1024 == 0) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// The threads of a parallel region. The first posts jobs, and waits only for the helpers that have joined one: a thread
// that the system has put aside holds nobody up, since the others take its tasks.
class Team {
 public:
  void run(Index workers, const Job& job) {
    job_ = &job, workers_.store(workers, std::memory_order_relaxed);
    state_.fetch_add(NEXT_JOB + OPEN);
    job(0);
    state_.fetch_sub(OPEN);
    for (Index spins = 0; state_.load(std::memory_order_acquire) & MEMBERS;) relax(spins);
  }

  void help(Index worker) {
    uint64_t last_job = 0;
    for (Index spins = 0;;) {
      uint64_t state = state_.load(std::memory_order_acquire);
      if (state & DISMISSED) return;
      const bool wanted = state & OPEN && state / NEXT_JOB != last_job && worker < workers_.load();
      if (!wanted) {
        relax(spins);
      } else if (state_.compare_exchange_weak(state, state + 1)) {
        (*job_)(worker);
        state_.fetch_sub(1);
        last_job = state / NEXT_JOB, spins = 0;
      }
    }
  }

  void dismiss() { state_.fetch_or(DISMISSED); }

 private:
  static constexpr uint64_t MEMBERS = 0xffff, OPEN = 1 << 16, DISMISSED = 1 << 17, NEXT_JOB = 1 << 18;

  alignas(64) std::atomic<uint64_t> state_{0};
  std::atomic<Index> workers_{0};
  const Job* job_ = nullptr;
};

thread_local Team* team = nullptr;  // the one that this thread leads

}  // namespace

bool Tasks::take(Index& task) {
  for (; drained_ < runs_.size(); ++drained_) {
    Run& run = runs_[(worker_ + drained_) % runs_.size()];
    task = run.next.fetch_add(1, std::memory_order_relaxed);
    if (task < run.end) return true;
  }
  return false;
}

Index workers_for(Index work) {
  constexpr Index WORK_PER_WAKE = 1 << 17;
  return std::clamp<Index>(work / WORK_PER_WAKE, 1, thread_count());
}

void parallel(Index tasks, Index workers, const std::function<void(Tasks&)>& worker) {
  workers = std::min(workers, tasks);
  std::vector<Tasks::Run> runs(workers);
  for (Index i = 0; i < workers; ++i) {
    runs[i].next.store(tasks * i / workers, std::memory_order_relaxed);
    runs[i].end = tasks * (i + 1) / workers;
  }
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  const Job job = [&](Index first) {
    try {
      Tasks mine(runs, first);
      worker(mine);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  if (workers == 1) job(0);
  if (workers > 1) team ? team->run(workers, job) : fork_and_join(workers, job);
  if (error) std::rethrow_exception(error);
}

void in_one_region(const std::function<void()>& work) {
  Team threads;
  std::exception_ptr error;
  fork_and_join(thread_count(), [&](Index worker) {
    if (worker > 0) return threads.help(worker);
    team = &threads;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    team = nullptr;
    threads.dismiss();
  });
  if (error) std::rethrow_exception(error);
}

void scratch(std::initializer_list<std::pair<float**, Index>> buffers) {
  struct alignas(64) Line {
    float floats[16];
  };
  thread_local std::vector<Line> memory;
  size_t lines = 0;
  for (const auto& [pointer, size] : buffers) lines += ceil_div(size, 16);
  if (memory.size() < lines) memory = std::vector<Line>(lines);
  Line* next = memory.data();
  for (const auto& [pointer, size] : buffers) {
    *pointer = reinterpret_cast<float*>(next);
    next += ceil_div(size, 16);
  }
}

}  // namespace mixpass
