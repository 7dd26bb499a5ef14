#include "chunked_rows.cuh"

namespace pk::gpu {
namespace {

// A thread writes one chunk.
template <class T>
__global__ void pad_groups_kernel(Ptr<const T> features, int group_width, int group_chunks, int64_t chunks,
                                  Ptr<Chunk<T>> padded) {
  const int64_t at = thread_number();
  if (at >= chunks) {
    return;
  }
  const int64_t group = at / group_chunks;  // counted over all rows
  const int column = (at - group * group_chunks) * kPerChunk<T>;
  const T* from = features + (group * group_width + column);
  padded[at] = load_pack<kPerChunk<T>>(from, group_width - column, /*whole=*/false);
}

}  // namespace

template <class T>
ChunkedRows<T>::ChunkedRows(const Device& device, const View<const T>& features, int64_t groups)
    : chunks_(features.tensor()), rows_(features.size(0)), groups_(groups) {
  const int64_t group_width = features.size(1) / groups;
  group_chunks_ = ceil_divide(group_width, kPerChunk<T>);
  if (Matrix<const T>(features, features.size(1), group_width).chunked) {
    return;
  }
  const int64_t chunks = rows_ * groups * group_chunks_;
  const auto padded = device.scratch<Chunk<T>>(chunks);
  device.launch_threads(pad_groups_kernel<T>, chunks, features, group_width, group_chunks_, chunks, padded);
  chunks_ = View<const Chunk<T>>(padded.tensor());
}

template class ChunkedRows<float>;
template class ChunkedRows<double>;
template class ChunkedRows<Half>;
template class ChunkedRows<BFloat16>;

}  // namespace pk::gpu
