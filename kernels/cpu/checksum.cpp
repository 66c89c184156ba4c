// The hash of `reference.checksum`. The compiler vectorises it well enough to keep up with the memory.
#include <algorithm>

#include "threads.h"

namespace mixpass {

int64_t checksum(const uint32_t* words, Index count) {
  constexpr uint32_t FACTORS[] = {0x1E3779B1, 0x7FEB352D, 0x2C1B3C6D};
  constexpr Index TASK_WORDS = 1 << 16, WORD_COST = 4;
  std::atomic<uint64_t> total{0};
  parallel(ceil_div(count, TASK_WORDS), workers_for(count * WORD_COST), [&](Tasks& tasks) {
    uint64_t sum = 0;
    for (Index task; tasks.take(task);) {
      const Index first = task * TASK_WORDS, end = std::min(count, first + TASK_WORDS);
      uint32_t place = uint32_t(first) * FACTORS[0];
      for (Index i = first; i < end; ++i, place += FACTORS[0]) {
        uint32_t hash = words[i] ^ place;
        hash = (hash ^ hash >> 16) * FACTORS[1];
        sum += (hash ^ hash >> 16) * FACTORS[2];
      }
    }
    total += sum;
  });
  return total;
}

}  // namespace mixpass
