// Gives each thread of a slab the epilogue's terms for its channels. A block works each one out once.
#pragma once

#include "../runtime/slabs.cuh"
#include "epilogue.cuh"

namespace pk::gpu {

template <class T>
using BlockTerms = Affine<acc_t<T>>[kSlabChannels];

// The whole block shares out its leading threads' terms.
template <class T>
PK_DEVICE auto share_columns(const Slabs<T>& slabs, BlockTerms<T>& affine, const Affine<acc_t<T>>& led) {
  if (threadIdx.x < kSlabChannels) {
    affine[threadIdx.x] = led;
  }
  __syncthreads();
  const auto part = slabs.part();
  return typename Epilogue<T>::Columns(part.channel, part.count, affine + part.channel_in_block());
}

template <class T>
PK_DEVICE auto load_columns(const Slabs<T>& slabs, BlockTerms<T>& affine, const Epilogue<T>& epilogue) {
  const int channel = slabs.led_channel();
  return share_columns(slabs, affine, channel >= 0 ? epilogue.terms().at(channel) : Affine<acc_t<T>>{});
}

}  // namespace pk::gpu
