#include "parallel.h"

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>
#include <mutex>

#include "os.h"

namespace pk {
namespace {

bool forked = false;
[[maybe_unused]] const bool watches_forks = call_in_forked_child([] { forked = true; });
thread_local bool inside_loop = false;

}  // namespace

int available_threads() {
  return forked || inside_loop ? 1 : static_cast<int>(torch::stable::get_num_threads());
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  const int64_t workers = count > 1 ? std::min<int64_t>(count, available_threads()) : 1;
  if (workers == 1) {
    for (int64_t index = 0; index < count; ++index) {
      task(context, index);
    }
    return;
  }
  std::atomic<int64_t> next = 0;
  std::mutex failure_mutex;
  std::exception_ptr failure;  // carried out by hand: the stable ABI would drop its message
  int64_t failed_index = count;
  torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) {
    inside_loop = true;
    for (int64_t index = next.fetch_add(1); index < count; index = next.fetch_add(1)) {
      try {
        task(context, index);
      } catch (...) {
        next = count;
        const std::lock_guard lock(failure_mutex);
        if (index < failed_index) {
          failure = std::current_exception();
        }
        failed_index = std::min(failed_index, index);
      }
    }
    inside_loop = false;
  });
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace pk
