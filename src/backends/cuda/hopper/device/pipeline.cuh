// A multistage pipeline from a producer's TMA loads to consumer warpgroups, with a full and an empty mbarrier a stage.
#pragma once

#include "backends/cuda/codegen/device/wgmma.cuh"
#include "backends/cuda/hopper/device/params.h"

/// A thread's view of shared memory, which is the mbarriers, the stages, and then the epilogue's buffers.
template <class Config>
class Pipeline {
 public:
  RABBET_INLINE explicit Pipeline(u32 stages) : stages_(stages) {
    extern __shared__ __align__(box_alignment) char shared[];
    base_ = uniform(__cvta_generic_to_shared(shared));
  }

  /// A warp sets up one mbarrier at a time, so all share the work.
  RABBET_INLINE void init_barriers(u32 warp) const {
    if (warp >= Config::warps || !elect_sync()) return;
    NO_UNROLL for (u32 i = warp; i < stages_; i += Config::warps) {
      barrier(i).init(1);
      barrier(most_stages + i).init(Config::tile_warps * (Config::multicast ? 2 : 1));
    }
    if (Config::ping_pong && warp < 2) order(warp).init(Config::tile_warps);
    spare(warp, 0).init(1);
    spare(warp, 1).init(1);
  }

  RABBET_INLINE u32 stages() const { return stages_; }
  RABBET_INLINE u32 first_stage() const { return base_ + barrier_bytes; }
  RABBET_INLINE u32 stage() const { return base_ + barrier_bytes + stage_ * Config::stage_bytes; }
  RABBET_INLINE u32 buffers() const { return base_ + barrier_bytes + stages_ * Config::stage_bytes; }
  RABBET_INLINE Mbarrier full() const { return barrier(stage_); }
  RABBET_INLINE Mbarrier empty() const { return barrier(most_stages + stage_); }
  /// Lets one side of a ping-pong into its mainloop.
  RABBET_INLINE Mbarrier order(u32 side) const { return barrier(first_order + side); }
  /// Each consumer warp has two, for one arrival.
  RABBET_INLINE Mbarrier spare(u32 warp, u32 i) const { return barrier(first_spare + 2 * warp + i); }

  RABBET_INLINE void advance() {
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
  }

  /// So many stages, with the division done once.
  struct Leap {
    u32 stages, phases;
  };
  RABBET_INLINE Leap leap_of(u32 count) const { return {uniform(count % stages_), uniform(count / stages_ & 1)}; }
  RABBET_INLINE void advance(Leap leap) {
    stage_ += leap.stages;
    phase_ ^= leap.phases;
    if (stage_ >= stages_) stage_ -= stages_, phase_ ^= 1;
  }

  RABBET_INLINE void producer_acquire() const { empty().wait(phase_ ^ 1); }
  RABBET_INLINE void consumer_wait() const { full().wait(phase_); }

  /// A warp hands a stage back: to this CTA's producer and, with multicast, to the other's.
  RABBET_INLINE static void consumer_release(Mbarrier stage) {
    if (Config::multicast && lane_index() < 2) stage.arrive_cluster(lane_index());
    if (!Config::multicast && lane_index() == 0) stage.arrive();
  }

 private:
  static constexpr u32 first_order = 2 * most_stages, first_spare = first_order + 2;

  RABBET_INLINE Mbarrier barrier(u32 i) const { return {base_ + 8 * i}; }

  u32 base_, stages_, stage_ = 0, phase_ = 0;
};
