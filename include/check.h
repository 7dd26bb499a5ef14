// Argument errors. std::invalid_argument reaches Python as a ValueError.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

// For set-up code that many kernels share. Inlined into each of them, it would take much of the build's time.
#define PK_OUT_OF_LINE [[gnu::noinline]]

namespace pk {

// Rows are numbered in 32 bits inside the kernels; element offsets are always 64-bit.
inline constexpr int64_t kMaxRows = INT32_MAX - 1;
inline constexpr int64_t kMaxChannels = 1 << 24;  // so that GPU kernels can count them in 32 bits
inline constexpr int64_t kMaxPairs = kMaxRows;    // in a radius search or a kernel map: some 20 GB

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char* op, Parts... parts) {
  std::ostringstream message;
  ((message << op << ": ") << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
inline void require(bool condition, const char* op, Parts... parts) {
  if (!condition) {
    fail(op, parts...);
  }
}

inline void require_rows(int64_t rows, const char* op, const char* name) {
  require(0 <= rows && rows <= kMaxRows, op, name, " must have 0 to ", kMaxRows, " rows, got ", rows);
}

inline void require_channels(int64_t channels, const char* op) {
  require(channels <= kMaxChannels, op, "there must be at most ", kMaxChannels, " channels, got ", channels);
}

}  // namespace pk
