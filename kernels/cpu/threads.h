// Tasks on torch's intra-op threads, and each thread's scratch memory.
#pragma once

#include <atomic>
#include <functional>
#include <initializer_list>
#include <utility>
#include <vector>

#include "kernels.h"

namespace mixpass {

// A worker takes its own run of tasks in order, which keeps its caches and prefetches useful. Then it helps the others.
class Tasks {
 public:
  struct alignas(64) Run {
    std::atomic<Index> next;
    Index end;
  };

  Tasks(std::vector<Run>& runs, Index worker) : runs_(runs), worker_(worker) {}
  bool take(Index& task);

 private:
  std::vector<Run>& runs_;
  Index worker_;
  size_t drained_ = 0;
};

// How many of torch's threads are worth waking for `work` multiply-adds.
Index workers_for(Index work);

// Runs `worker` on up to `workers` threads, and rethrows what it throws.
void parallel(Index tasks, Index workers, const std::function<void(Tasks&)>& worker);

// Runs `work` on this thread, in one parallel region whose other threads serve its calls of `parallel`. Anything else
// that would use threads, such as one of torch's ops, then runs on this thread alone.
void in_one_region(const std::function<void()>& work);

// Points each pointer at that many uninitialised floats, aligned to a cache line, until this thread's next call.
void scratch(std::initializer_list<std::pair<float**, Index>> buffers);

}  // namespace mixpass
