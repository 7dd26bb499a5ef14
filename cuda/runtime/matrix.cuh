// Rows of features, which move in chunks of 16 bytes wherever their width and address allow.
#pragma once

#include "pack.cuh"

namespace pk::gpu {

template <class T>
inline constexpr int kPerChunk = 16 / sizeof(T);
template <class T>
using Chunk = Pack<T, kPerChunk<T>>;

// Rows of a tensor, of which a tile takes some columns.
template <class T>
struct Matrix {
  using Value = std::remove_const_t<T>;

  // Each group of `group_width` columns starts a run of chunks.
  Matrix(Ptr<T> values, int64_t width, int64_t group_width)
      : values(values), width(width), chunked(values.aligned_to(16) && group_width * sizeof(T) % 16 == 0) {}

  // Moves down a column, in what compiles to a single multiply-add.
  PK_DEVICE T* below(T* top, uint32_t rows) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    const uint32_t pitch = width * sizeof(T);
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(top) + uint64_t{rows} * pitch);
  }

  // The chunk that starts at a column. Only `count` of its values exist, and the rest read as zero.
  PK_DEVICE Chunk<Value> load(int64_t row, int column, int count) const {
    return load_pack<kPerChunk<T>, Value>(below(values + column, row), count, chunked);
  }

  PK_DEVICE void store(int64_t row, int column, int count, const Chunk<Value>& chunk) const {
    store_pack(below(values + column, row), count, chunked, chunk);
  }

  Ptr<T> values;
  int width;
  bool chunked;  // whether it can be moved in whole chunks
};

}  // namespace pk::gpu
