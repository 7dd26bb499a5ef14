// Rows of features in the one form that a product's pipeline copies: whole, aligned chunks.
#pragma once

#include "../runtime/matrix.cuh"

namespace pk::gpu {

template <class T>
class ChunkedRows {
 public:
  // What a kernel takes.
  struct Source {
    Ptr<const Chunk<T>> chunks;
    uint32_t rows;
    uint32_t row_bytes;
    int group_chunks;
  };

  // Refers to the features if they have that form. Otherwise it copies them, and pads each group with zeros.
  ChunkedRows(const Device& device, const View<const T>& features, int64_t groups);

  operator Source() const {
    return {chunks_, rows_, static_cast<uint32_t>(groups_ * group_chunks_ * sizeof(Chunk<T>)), group_chunks_};
  }

 private:
  View<const Chunk<T>> chunks_;
  uint32_t rows_;
  int groups_;
  int group_chunks_;
};

}  // namespace pk::gpu
