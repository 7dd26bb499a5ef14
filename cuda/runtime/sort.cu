#include <array>

#include "sort.cuh"

namespace pk::gpu {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

// Leaves the results at the start of `stack`.
void call_aten(const Device& device, const char* name, const char* overload, StableIValue* stack) {
  if (torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS) {
    device.call.out_of_memory(name);
  }
}

}  // namespace

template <class Key>
Sorted<Key> sort(const Device& device, const Tensor& keys) {
  std::array stack = {from(keys), /*stable=*/from(std::optional(true)), /*dim=*/from(int64_t{0}),
                      /*descending=*/from(false)};
  call_aten(device, "aten::sort", "stable", stack.data());
  return {View<const Key>(to<Tensor>(stack[0])), View<const int64_t>(to<Tensor>(stack[1]))};
}

template Sorted<int32_t> sort(const Device&, const Tensor&);
template Sorted<int64_t> sort(const Device&, const Tensor&);

View<const int64_t> running_sums(const Device& device, const Tensor& counts) {
  std::array stack = {from(counts), /*dim=*/from(int64_t{0}), /*dtype=*/from(std::nullopt)};  // ints widen
  call_aten(device, "aten::cumsum", "", stack.data());
  return View<const int64_t>(to<Tensor>(stack[0]));
}

}  // namespace pk::gpu
