#include "parallel.h"

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <vector>

#include "memory.h"
#include "os.h"

namespace pk {
namespace {

bool forked = false;
[[maybe_unused]] const bool watches_forks = call_in_forked_child([] { forked = true; });
thread_local bool inside_loop = false;

// The consecutive tasks that one thread starts on, before it helps the others. Successive loops over an array
// then find their part in that core's cache, and two threads seldom both clear one fresh huge page.
struct alignas(kCacheLine) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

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
  std::vector<Share> shares(workers);
  for (int64_t worker = 0; worker < workers; ++worker) {
    shares[worker].next = count * worker / workers;
    shares[worker].end = count * (worker + 1) / workers;
  }
  std::mutex failure_mutex;
  std::exception_ptr failure;  // carried out by hand: the stable ABI would drop its message
  std::atomic<int64_t> failed_index = count;
  const auto finish = [&](Share& share) {
    while (share.next < share.end) {
      const int64_t index = share.next.fetch_add(1);
      if (index >= share.end || index > failed_index) {
        return;
      }
      try {
        task(context, index);
      } catch (...) {
        const std::lock_guard lock(failure_mutex);
        if (index < failed_index) {
          failure = std::current_exception();
          failed_index = index;
        }
      }
    }
  };
  torch::stable::parallel_for(0, workers, 1, [&](int64_t worker, int64_t) {
    inside_loop = true;
    for (int64_t turn = 0; turn < workers; ++turn) {
      finish(shares[(worker + turn) % workers]);
    }
    inside_loop = false;
  });
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace pk
