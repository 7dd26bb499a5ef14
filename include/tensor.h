// Checked tensor views and dtype dispatch. Kernels reach tensor memory through these alone.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "check.h"
#include "string_arg.h"

namespace pk {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

using Shape = std::vector<int64_t>;
inline constexpr int64_t kAny = -1;  // in an expected Shape

template <class T>
inline constexpr ScalarType kDtype = torch::headeronly::CppTypeToScalarType<std::remove_const_t<T>>::value;

// The type that sums of T accumulate in.
template <class T>
using acc_t = std::conditional_t<std::is_same_v<T, double>, double, float>;

namespace gpu {
template <class T>
class Ptr;
}

// A contiguous tensor of known dtype and shape, or nothing. `const void` stands for any dtype.
template <class T>
class View {
 public:
  View() = default;
  View(const View&) = default;
  View(View&&) = default;
  View& operator=(const View&) = default;
  View& operator=(View&&) = default;
  PK_OUT_OF_LINE ~View() {}

  PK_OUT_OF_LINE explicit View(Tensor tensor) : tensor_(std::move(tensor)) {
    if constexpr (std::is_const_v<T>) {
      address_ = static_cast<T*>(tensor_->const_data_ptr());
    } else {
      address_ = static_cast<T*>(tensor_->mutable_data_ptr());
    }
  }

  // Of a tensor whose values a kernel reads and then replaces.
  static View updating(Tensor tensor) {
    View view;
    view.address_ = static_cast<T*>(tensor.data_ptr());
    view.tensor_ = std::move(tensor);
    return view;
  }

  explicit operator bool() const { return tensor_.has_value(); }
  const Tensor& tensor() const { return *tensor_; }
  PK_OUT_OF_LINE int64_t size(int dim) const { return tensor_->size(dim); }
  PK_OUT_OF_LINE int64_t numel() const { return tensor_ ? tensor_->numel() : 0; }
  T* cpu_data() const { return address_; }  // CUDA code cannot call this, and converts the view to a Ptr

 private:
  template <class U>
  friend class gpu::Ptr;
  OptionalTensor tensor_;
  T* address_ = nullptr;
};

PK_OUT_OF_LINE inline std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAny ? "*" : std::to_string(size));
  }
  return "[" + text + "]";
}

// An allocation failed. The stable ABI drops the allocator's own message.
struct OutOfMemory : std::runtime_error {
  OutOfMemory(const std::string& op, const std::string& purpose, int device)
      : std::runtime_error(op + ": out of memory for " + purpose), op(op), purpose(purpose), device(device) {}

  std::string op;
  std::string purpose;
  int device;
};

// One call of an op: its name, for errors, and the tensor whose device all others must share.
class Call {
 public:
  Call(const char* op, Tensor first) : op(op), first_(std::move(first)) {}

  template <class T>
  PK_OUT_OF_LINE View<const T> input(const char* name, const Tensor& tensor, const Shape& expected) const {
    if constexpr (!std::is_void_v<T>) {
      require(tensor.scalar_type() == kDtype<T>, op, name, " must have dtype ", kDtype<T>, ", got ",
              tensor.scalar_type());
    }
    return View<const T>(checked(name, tensor, expected));
  }

  template <class T>
  View<const T> input(const char* name, const OptionalTensor& tensor, const Shape& expected) const {
    return tensor ? input<T>(name, *tensor, expected) : View<const T>();
  }

  // An input that the op changes in place.
  template <class T>
  View<T> updated(const char* name, const OptionalTensor& tensor, const Shape& expected) const {
    if (!tensor) {
      return {};
    }
    require(tensor->is_contiguous(), op, name, " must be contiguous");
    return View<T>::updating(input<T>(name, *tensor, expected).tensor());
  }

  // An uninitialised tensor.
  template <class T>
  PK_OUT_OF_LINE View<T> output(const Shape& shape) const {
    return View<T>(allocate(shape, kDtype<T>));
  }

  PK_OUT_OF_LINE Tensor allocate(const Shape& shape, ScalarType dtype) const {
    try {
      return torch::stable::new_empty(first_, shape, dtype);
    } catch (const std::runtime_error&) {
      out_of_memory("a tensor of shape " + to_string(shape));
    }
  }

  [[noreturn]] void out_of_memory(const std::string& purpose) const {
    throw OutOfMemory(op, purpose, device_index());
  }

  int device_index() const { return first_.get_device_index(); }

  const char* const op;

 private:
  // Returns it contiguous.
  PK_OUT_OF_LINE Tensor checked(const char* name, const Tensor& tensor, const Shape& expected) const {
    require(tensor.device() == first_.device(), op, name, " is not on the device of the other tensors");
    const auto shape = tensor.sizes();
    const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
    if (!std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), fits)) {
      fail(op, name, " must have shape ", to_string(expected), ", got ", to_string(shape.vec()));
    }
    if (tensor.is_contiguous()) {
      return tensor;
    }
    try {
      return torch::stable::contiguous(tensor);
    } catch (const std::runtime_error&) {
      out_of_memory("a contiguous copy of " + std::string(name) + ", of shape " + to_string(shape.vec()));
    }
  }

  Tensor first_;
};

// Calls `body.operator()<T>()` for whichever of the listed types `tensor` holds.
template <class T, class... Others, class Body>
auto dispatch(const char* op, const Tensor& tensor, const Body& body) {
  if (tensor.scalar_type() == kDtype<T>) {
    return body.template operator()<T>();
  }
  if constexpr (sizeof...(Others) > 0) {
    return dispatch<Others...>(op, tensor, body);
  } else {
    fail(op, "dtype ", tensor.scalar_type(), " is not supported");
  }
}

template <class Body>
auto dispatch_features(const char* op, const Tensor& tensor, const Body& body) {
  return dispatch<float, double, Half, BFloat16>(op, tensor, body);
}

// Positions arrive already widened to the type that distances are measured in.
template <class Body>
auto dispatch_positions(const char* op, const Tensor& tensor, const Body& body) {
  return dispatch<float, double>(op, tensor, body);
}

// For kernels that only copy: an unsigned integer as wide as the tensor's elements.
template <class Body>
auto dispatch_width(const char* op, const Tensor& tensor, const Body& body) {
  switch (tensor.element_size()) {
    case 1:
      return body.template operator()<uint8_t>();
    case 2:
      return body.template operator()<uint16_t>();
    case 4:
      return body.template operator()<uint32_t>();
    case 8:
      return body.template operator()<uint64_t>();
  }
  fail(op, "dtype ", tensor.scalar_type(), " is not supported");
}

}  // namespace pk
