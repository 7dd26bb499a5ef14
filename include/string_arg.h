// The type of a `str` argument. Up to torch 2.13, unboxing one into a std::string leaks a copy on every call.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace pk {

struct StringArg : std::string {
  using std::string::string;
};

}  // namespace pk

template <>
struct torch::stable::detail::ToImpl<pk::StringArg> {
  static pk::StringArg call(StableIValue value, uint64_t /*build_version*/, bool /*is_internal*/) {
    const auto handle = torch::stable::detail::to<StringHandle>(value);
    const char* characters = nullptr;
    size_t length = 0;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    pk::StringArg text(characters, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }
};
