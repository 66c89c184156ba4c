#include "threads.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <exception>
#include <memory>

namespace mixpass {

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
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return std::clamp<Index>(work / WORK_PER_WAKE, 1, threads);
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
  auto work = [&](Index first) {
    try {
      Tasks mine(runs, first);
      worker(mine);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  // Unlike at::parallel_for, this is compiled into torch: it needs no OpenMP flag, and cannot start a second pool.
  const auto call = [](int64_t first, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(first); };
  torch_parallel_for(0, workers, 1, call, &work);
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
