// A block is one loading thread and a few groups of multiplying warps, with a ring of stages between them. A stage
// holds one step, which is 64 terms deep: the left operand's rows, and then the right one's.
#pragma once

#include "backends/cuda/codegen/device/wgmma.cuh"
#include "backends/cuda/hopper/device/sizes.h"

/// A tile is `Groups` x `Slabs` x 64 rows by `Columns`. Two `Teams` of such groups take tiles in turn, so that one's
/// epilogue hides under the other's multiplications. `Paired` blocks have the same columns, and each loads half of the
/// right operand for both. hopper/tiling.h is the host's side of this.
template <class Type, int Groups, int Slabs, int Columns, int Teams, bool Paired, bool RightAcross>
struct Tiling {
  using T = Type;
  using Right = SharedOperand<RightAcross>;
  using Tile = Pack<Sums<Columns>, Slabs>;
  static constexpr u32 groups = Groups, slabs = Slabs, columns = Columns, teams = Teams;
  static constexpr bool paired = Paired, right_across = RightAcross;
  static constexpr u32 rows = Groups * Slabs * slab_rows, team_warps = Groups * group_warps, warps = Teams * team_warps;
  static constexpr u32 left_bytes = rows * box_row_bytes, stage_bytes = left_bytes + Columns * box_row_bytes;

  /// Within a tile, in the warp's first slab.
  RABBET_INLINE static u32 first_row(u32 warp) {
    return warp / group_warps % Groups * Slabs * slab_rows + warp % group_warps * warp_rows;
  }
};

/// A thread's view of shared memory, which is the barriers, the stages, and then the epilogue's buffers.
template <class Tiles>
class Pipeline {
 public:
  RABBET_INLINE explicit Pipeline(u32 stages) : stages_(stages) {
    extern __shared__ __align__(box_alignment) char shared[];
    base_ = uniform(__cvta_generic_to_shared(shared));
  }

  /// A warp sets up one barrier at a time, so all share the work.
  RABBET_INLINE void init_barriers(u32 warp) const {
    if (warp >= Tiles::warps || !elect()) return;
    NO_UNROLL for (u32 i = warp; i < stages_; i += Tiles::warps) {
      barrier(i).init(1);
      barrier(most_stages + i).init(Tiles::team_warps * (Tiles::paired ? 2 : 1));
    }
    if (Tiles::teams > 1 && warp < Tiles::teams) turn(warp).init(Tiles::team_warps);
    spare(warp, 0).init(1);
    spare(warp, 1).init(1);
  }

  RABBET_INLINE u32 stages() const { return stages_; }
  RABBET_INLINE u32 stage() const { return base_ + barrier_bytes + stage_ * Tiles::stage_bytes; }
  RABBET_INLINE u32 buffers() const { return base_ + barrier_bytes + stages_ * Tiles::stage_bytes; }
  RABBET_INLINE Barrier full() const { return barrier(stage_); }
  RABBET_INLINE Barrier empty() const { return barrier(most_stages + stage_); }
  RABBET_INLINE Barrier turn(u32 team) const { return barrier(first_turn + team); }
  /// Each multiplying warp has two, for one arrival.
  RABBET_INLINE Barrier spare(u32 warp, u32 i) const { return barrier(first_spare + 2 * warp + i); }

  RABBET_INLINE void advance() {
    if (++stage_ == stages_) stage_ = 0, parity_ ^= 1;
  }
  RABBET_INLINE void skip(u32 steps) {
    stage_ += steps;
    parity_ ^= stage_ / stages_ & 1;
    stage_ %= stages_;
  }

  RABBET_INLINE void await_empty() const { empty().wait(parity_ ^ 1); }
  RABBET_INLINE void await_full() const { full().wait(parity_); }

  /// A warp hands a stage back: to this block's loader and, in a pair, to the other's.
  RABBET_INLINE static void release(Barrier stage) {
    if (Tiles::paired && lane_index() < 2) stage.arrive_in(lane_index());
    if (!Tiles::paired && lane_index() == 0) stage.arrive();
  }

  /// Adds the next stages' products to a warp's sums. `on_last_issued` runs while the last are still in flight.
  template <class Tile, class Callback>
  RABBET_INLINE void multiply(Tile& sums, u32 warp, u32 steps, Callback on_last_issued) {
    constexpr u32 slab_bytes = slab_rows * box_row_bytes;
    const u32 first_slab = warp / group_warps % Tiles::groups * Tiles::slabs;
    Barrier previous{};
    pin(sums);
    __builtin_assume(steps > 0);  // a way round the loop would have ptxas move the sums, and then serialize it
    NO_UNROLL for (u32 step = 0; step < steps; ++step, advance()) {
      const auto left = SharedOperand<false>::at(stage()).after(first_slab * slab_bytes);
      const auto right = Tiles::Right::at(stage()).after(Tiles::left_bytes);
      await_full();
      open_mma_group();
      UNROLL for (u32 k = 0; k < box_columns / mma_depth; ++k) {
        UNROLL for (u32 slab = 0; slab < Tiles::slabs; ++slab) {
          Wgmma<typename Tiles::T, Tiles::columns>::add(sums[slab], left.after(slab * slab_bytes).step(k),
                                                        right.step(k));
        }
      }
      close_mma_group();
      await_mma_groups<1>();  // one group stays in flight, so the stage to hand back is the one before
      if (step > 0) release(previous);
      previous = empty();
    }
    on_last_issued();
    await_mma_groups<0>();
    pin(sums);
    release(previous);
  }

 private:
  static constexpr u32 first_turn = 2 * most_stages, first_spare = first_turn + 2;

  RABBET_INLINE Barrier barrier(u32 i) const { return {base_ + 8 * i}; }

  u32 base_, stages_, stage_ = 0, parity_ = 0;
};
