// Loops on torch's thread pool. No kernel's result depends on how its tasks are shared out.
#pragma once

#include <algorithm>
#include <cstdint>

#include "rounding.h"

namespace pk {

// It is 1 inside another parallel loop, and in a forked child, whose inherited pool would hang.
int available_threads();

// Hands tasks to threads as they fall idle, and rethrows the lowest failed task's exception.
void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context);

template <class Task>
void parallel_tasks(int64_t count, const Task& task) {
  run_tasks(
      count, [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); }, &task);
}

// Calls `body(begin, end)` on consecutive ranges of `grain` items.
template <class Body>
void parallel_ranges(int64_t count, int64_t grain, const Body& body) {
  parallel_tasks(ceil_divide(count, grain),
                 [&](int64_t index) { body(index * grain, std::min(count, (index + 1) * grain)); });
}

// The grain that gives a task enough to do to be worth waking a thread.
inline int64_t grain_for(int64_t work_per_item) {
  constexpr int64_t kWorkPerTask = 1 << 15;
  return std::max<int64_t>(1, kWorkPerTask / std::max<int64_t>(1, work_per_item));
}

}  // namespace pk
