// A convolution's main loop. It streams the input rows that a tile's outputs read, and the taps' weights,
// through shared memory, and skips every tap that none of those outputs has.
//
// It takes the taps in runs. For each run, a table gives every output's input row at each tap. A table plan
// is such a table, with all its taps in one run. A link plan is turned into one in shared memory, run by run.
#pragma once

#include "conv_tile.cuh"
#include "tile_rows.cuh"

namespace pk::gpu {

template <class Tiling>
struct MainLoopShared {
  typename Tiling::Stages stages;
  LinkTable<kTileRows> table;
};

template <class Tiling>
  requires(Tiling::kBlockM == kTallTileRows)
struct MainLoopShared<Tiling> {
  typename Tiling::Stages stages;
};

template <class Tiling, bool Narrow>
class MainLoop {
 public:
  using T = typename Tiling::Value;

  PK_DEVICE MainLoop(const Convolution<T>& conv, const TileCoord& tile, MainLoopShared<Tiling>& shared,
                     typename Tiling::Mma& mma)
      : conv_(conv), tile_(tile), shared_(shared), mma_(mma) {}

  // The shared memory is free again when this returns.
  PK_DEVICE void run() {
    const Plan& plan = conv_.plan;
    if (plan.table.identity) {
      set_rows([&](int pass) { return plan.table.own_row(tile_.first_position + A::gathered_row(pass)); });
    }
    if constexpr (Tiling::kBlockM == kTallTileRows) {
      multiply_run(taps_of_tile<kTallTileRows>(plan.table, tile_.first_position));
    } else {
      // One loop serves both plans, so that the kernel holds only one copy of the product.
      const bool owns_links = !plan.tabled && threadIdx.x < kTileRows;
      auto links = owns_links ? plan.links.output(tile_.first_position + threadIdx.x) : LinkPlan::Output{};
      TapRun run;
      do {
        run = plan.tabled ? taps_of_tile<kTileRows>(plan.table, tile_.first_position)
                          : shared_.table.advance(plan.links, links);
        multiply_run(run);
      } while (!plan.tabled && run.taps);
    }
    checked_below(highest_, plan.table.inputs + 1);
  }

 private:
  using A = typename Tiling::A;
  using B = typename Tiling::B;
  using Stage = typename Tiling::Stage;

  PK_DEVICE void multiply_run(TapRun run) {
    if constexpr (Narrow) {
      multiply_narrow(run);
    } else {
      multiply_wide(run);
    }
  }

  // Starts to load one tap's rows. Nothing touches them until the next step, so a product hides the latency.
  PK_DEVICE void fetch(uint32_t tap) {
    if constexpr (Tiling::kBlockM == kTileRows) {
      if (!conv_.plan.tabled) {
        return set_rows([&](int pass) { return shared_.table.source_row(tap, A::gathered_row(pass)); });
      }
    }
    const int32_t* own = conv_.plan.table.source_rows(tap) + (tile_.first_position + A::gathered_row(0));
    set_rows([&](int pass) { return own[pass * A::kRowsPerPass]; });
  }

  template <class RowOf>
  PK_DEVICE void set_rows(const RowOf& row_of) {
#pragma unroll
    for (int pass = 0; pass < A::kPasses; ++pass) {
      rows_[pass] = row_of(pass);
    }
  }

  // A tap takes one step or more. The block runs its split's share of the steps.
  PK_DEVICE void multiply_wide(TapRun run) {
    const int steps_per_tap = static_cast<uint32_t>(conv_.shape.depth) / Tiling::kDepth;
    int steps = __popc(run.taps) * steps_per_tap;
    int k_step = 0;
    if (tile_.splits > 1) {
      const int begin = steps * tile_.split / tile_.splits;
      steps = steps * (tile_.split + 1) / tile_.splits - begin;
      k_step = begin % steps_per_tap;
      for (int skipped = begin / steps_per_tap; skipped > 0; --skipped) {
        run.taps &= run.taps - 1;
      }
    }

    if (run.taps && !conv_.plan.table.identity) {
      fetch(lowest_bit(run.taps));
    }
    const Chunk<T>* first_weights = panel(run.first_tap) + threadIdx.x;
    const Chunk<T>* weights =
        first_weights + max(0, lowest_bit(run.taps)) * conv_.tap_pitch + k_step * B::kChunks;
    multiply(steps, [&](Stage& stage) {
      stage.a.gather(conv_.features, tile_.group, k_step * Tiling::kDepth + A::gathered_chunk(), rows_);
      stage.b.copy(weights);
      weights += B::kChunks;
      if (++k_step < steps_per_tap) {
        return;
      }
      note_rows();
      k_step = 0;
      run.taps &= run.taps - 1;
      if (run.taps) {
        fetch(lowest_bit(run.taps));
        weights = first_weights + lowest_bit(run.taps) * conv_.tap_pitch;
      }
    });
  }

  // A tap takes only one chunk or two, so a step takes several of the taps that the tile has.
  PK_DEVICE void multiply_narrow(TapRun run) {
    static_assert(B::kChunks == kMmaThreads && B::kExtent == kWarpSize, "a warp copies one chunk along K");
    const int depth_bits = conv_.shape.depth - 1;  // it is both a mask and a shift
    const int chunks = __popc(run.taps) << depth_bits;
    const int lanes_tap = nth_bit(run.taps, min(lane(), __popc(run.taps) - 1));
    const auto tap_of = [&](int chunk) { return from_lane(lanes_tap, chunk >> depth_bits); };

    // Which of the run's chunks along K this thread copies next, of each operand.
    int a_chunk = A::gathered_chunk();
    int b_chunk = warp_in_block();
    const int chunk_in_tap = a_chunk & depth_bits;
    const Chunk<T>* first_weights = panel(run.first_tap) + (b_chunk & depth_bits) * B::kExtent + lane();
    if (run.taps) {
      fetch(tap_of(a_chunk));
    }
    multiply((chunks + kShallow - 1) / kShallow, [&](Stage& stage) {
      stage.a.gather(conv_.features, tile_.group, a_chunk < chunks ? chunk_in_tap : kShallow, rows_);
      stage.b.copy(first_weights + tap_of(b_chunk) * conv_.tap_pitch, b_chunk < chunks);
      note_rows();
      a_chunk += kShallow;
      b_chunk += kShallow;
      fetch(tap_of(a_chunk));
    });
  }

  PK_DEVICE const Chunk<T>* panel(int tap) const {
    return conv_.weights + conv_.first_tap + tap * conv_.tap_pitch +
           conv_.shape.panel(tile_.group, tile_.column_block);
  }

  // The gather skips a row that is out of range, so it is enough to check the highest after the loop.
  PK_DEVICE void note_rows() {
#pragma unroll
    for (int32_t row : rows_) {
      highest_ = max(highest_, row + 1u);
    }
  }

  template <class Load>
  PK_DEVICE void multiply(int steps, const Load& load) {
    run_pipeline(shared_.stages, steps, load, [&](const Stage& stage) { mma_.add(stage.a, stage.b); });
  }

  const Convolution<T>& conv_;
  const TileCoord& tile_;
  MainLoopShared<Tiling>& shared_;
  typename Tiling::Mma& mma_;
  int32_t rows_[A::kPasses];  // the input rows that this thread gathers at the present tap
  uint32_t highest_ = 0;      // input row, plus one
};

}  // namespace pk::gpu
