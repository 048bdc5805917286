// What the micro-kernels of products share.
//
// Highway includes this once for each instruction set, which is what the toggling guard is for.
#if defined(RABBET_REGISTER_TILES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RABBET_REGISTER_TILES_H
#undef RABBET_REGISTER_TILES_H
#else
#define RABBET_REGISTER_TILES_H
#endif

#include <hwy/highway.h>

#include "backends/cpu/gemm/micro_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace rabbet::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
constexpr auto lanes = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<T>()));

/// Applies a Finish, from copies that stores cannot alias.
template <class Tag>
class Finisher {
 public:
  using T = hn::TFromD<Tag>;

  HWY_INLINE Finisher(const Finish& finish, T* results)
      : results_(results), bias_(static_cast<const T*>(finish.bias)), addend_(static_cast<const T*>(finish.addend)) {
    if (finish.bounds == nullptr) return;
    low_ = static_cast<T>(finish.bounds->low);
    high_ = static_cast<T>(finish.bounds->high);
    has_low_ = true;
    has_high_ = finish.bounds->high < __builtin_inf();
  }

  HWY_INLINE void store(hn::Vec<Tag> sum, int64_t column, int64_t offset) const {
    constexpr Tag tag;
    if (bias_ != nullptr) sum += hn::LoadU(tag, bias_ + column);
    if (addend_ != nullptr) sum += hn::LoadU(tag, addend_ + offset);
    // Comparisons keep NaN, where the processor's maximum and minimum would not.
    if (has_low_) sum = hn::IfThenElse(hn::Lt(sum, hn::Set(tag, low_)), hn::Set(tag, low_), sum);
    if (has_high_) sum = hn::IfThenElse(hn::Gt(sum, hn::Set(tag, high_)), hn::Set(tag, high_), sum);
    hn::StoreU(sum, tag, results_ + offset);
  }

 private:
  T* results_;
  const T* bias_;
  const T* addend_;
  T low_ = 0;
  T high_ = 0;
  bool has_low_ = false;
  bool has_high_ = false;
};

/// Where a tile's loop prefetches, and how far that moves on with each step.
struct Prefetch {
  const char* address;
  int64_t step;
};

template <class Tile, int rows>
void multiply_tiles(const PanelProduct& product, int64_t first_row, int64_t tiles, Prefetch& shared) {
  Prefetch prefetch = shared;
  for (int64_t tile = 0; tile < tiles; ++tile)
    Tile::template multiply<rows>(product, first_row + tile * rows, prefetch);
  shared = prefetch;
}

/// Covers the rows with `Tile::multiply<rows>`, each step of whose loop reads `Tile::step_bytes` of the panel.
template <class Tile>
void multiply_panel(const PanelProduct& product) {
  static constexpr std::array by_rows{multiply_tiles<Tile, 1>, multiply_tiles<Tile, 2>,
                                      multiply_tiles<Tile, 3>, multiply_tiles<Tile, 4>,
                                      multiply_tiles<Tile, 5>, multiply_tiles<Tile, register_rows>};
  // The rows are dealt out evenly, since a tile of one or two waits on its own sums.
  const int64_t tiles = ceil_div(product.rows, register_rows);
  const int64_t rows = product.rows / tiles;
  const int64_t taller = product.rows % tiles;
  Prefetch prefetch{static_cast<const char*>(product.next_panel), ceil_div(Tile::step_bytes, tiles)};
  if (taller > 0) by_rows[rows](product, 0, taller, prefetch);
  by_rows[rows - 1](product, taller * (rows + 1), tiles - taller, prefetch);
}

/// Two vectors of each row, which stay in registers: with six rows that is 12 of AVX2's 16.
template <class T, int rows>
using Sums = hn::Vec<hn::ScalableTag<T>>[rows][2];

/// Empty braces do not clear NEON's vectors.
template <class T, int rows>
HWY_INLINE void clear(Sums<T, rows>& sums) {
#pragma GCC unroll 8
  for (auto& row : sums) row[0] = row[1] = hn::Zero(hn::ScalableTag<T>());
}

template <class T, int rows>
HWY_INLINE void start_sums(Sums<T, rows>& sums, const PanelProduct& product, int64_t first_row) {
  clear<T, rows>(sums);
  const void* first_touched = product.finish.addend != nullptr ? product.finish.addend : product.c;
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row)
    __builtin_prefetch(static_cast<const T*>(first_touched) + (first_row + row) * product.c_pitch);
}

template <class T, int rows>
HWY_INLINE void finish_sums(const Sums<T, rows>& sums, const PanelProduct& product, int64_t first_row) {
  const int64_t c_pitch = product.c_pitch;
  const Finisher<hn::ScalableTag<T>> finisher(product.finish, static_cast<T*>(product.c));
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row) {
    finisher.store(sums[row][0], 0, (first_row + row) * c_pitch);
    finisher.store(sums[row][1], lanes<T>, (first_row + row) * c_pitch + lanes<T>);
  }
}

}  // namespace rabbet::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
