// Running sums.
#pragma once

#include "backends/cuda/codegen/device/warp.cuh"
#include "backends/cuda/generated/device/sizes.h"

template <class In, class Out, int Rank>
struct Scan {
  using Sum = Compute<Out>;

  i64 totals_only;  ///< Long lines are cut into parts, whose totals a first launch finds.
  IndexSpace<Rank> lines;
  Operand<const In, Rank> in;
  Operand<Out, Rank> out;
  i64 in_step, out_step, length, part_length;
  Sum* part_totals;

  /// For many lines side by side in memory, or short ones.
  RABBET_INLINE void by_threads() const {
    const Index line = Index(blockIdx.x) * scan_threads + threadIdx.x;
    if (line >= Index(lines.count)) return;
    const Coords<Rank> at = lines.coords(line);
    Sum sum = 0;
    _Pragma("unroll 4") for (Index i = 0; i < Index(length); ++i) write(at, i, sum += read(at, i));
  }

  /// A block for each part of each line.
  RABBET_INLINE void by_blocks() const {
    const Coords<Rank> at = lines.coords(blockIdx.x);
    Sum* totals = part_totals + i64(blockIdx.x) * gridDim.y;
    Sum carry = 0;
    if (!totals_only && blockIdx.y > 0) {
      Sum earlier = 0;
      for (int part = threadIdx.x; part < blockIdx.y; part += scan_threads) earlier += totals[part];
      sum_before(earlier, carry);
    }
    const i64 begin = blockIdx.y * part_length, end = min(begin + part_length, length);
    for (i64 tile = begin; tile < end; tile += scan_tile) {
      const i64 first = tile + scan_items * threadIdx.x;
      Sum sums[scan_items];
      UNROLL for (int i = 0; i < scan_items; ++i) sums[i] =
          (i > 0 ? sums[i - 1] : 0) + (first + i < end ? read(at, first + i) : 0);
      const Sum before = sum_before(sums[scan_items - 1], carry);
      UNROLL for (int i = 0; i < scan_items; ++i) {
        if (!totals_only && first + i < end) write(at, first + i, before + sums[i]);
      }
    }
    if (totals_only && threadIdx.x == 0) totals[blockIdx.y] = carry;
  }

 private:
  RABBET_INLINE Sum read(const Coords<Rank>& at, Index i) const {
    return convert<Sum>(to_compute(in.address(at)[i * Index(in_step)]));
  }
  RABBET_INLINE void write(const Coords<Rank>& at, Index i, Sum sum) const {
    out.address(at)[i * Index(out_step)] = to_storage<Out>(sum);
  }

  /// The carry plus the values of the threads before this one. The carry then gains the whole block's.
  /// It never subtracts, which would turn an infinity into NaN.
  RABBET_INLINE static Sum sum_before(Sum value, Sum& carry) {
    __shared__ Sum warp_totals[scan_threads / warp_size];
    const int lane = lane_index(), warp = warp_index();
    const auto from_below = [&](int distance) {
      const Sum other = shuffled(value, [&](u32 word) { return __shfl_up_sync(~0u, word, distance); });
      return lane >= distance ? other : Sum(0);
    };
    UNROLL for (int distance = 1; distance < warp_size; distance *= 2) value += from_below(distance);
    Sum before = from_below(1);
    __syncthreads();  // the last call may still be reading
    if (lane == warp_size - 1) warp_totals[warp] = value;
    __syncthreads();
    UNROLL for (int other = 0; other < scan_threads / warp_size; ++other) {
      if (other == warp) before += carry;
      carry += warp_totals[other];
    }
    return before;
  }
};
