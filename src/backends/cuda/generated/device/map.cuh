// Kernels in which each thread computes one small tile of the result by itself.
#pragma once

#include "backends/cuda/codegen/device/warp.cuh"
#include "backends/cuda/generated/device/sizes.h"

/// `VectorWidth` neighbours along the last axis, in each of `Rows` rows along the axis before it.
template <int Rank, int VectorWidth, int Rows>
struct Tile {
  static constexpr int size = VectorWidth * Rows;

  Coords<Rank> at;
  int count;  ///< Below `VectorWidth` only at the end of a flat tensor.

  /// An operand that `Repeats` is the same in all rows.
  template <Access How, bool Repeats = false, class T>
  RABBET_INLINE Array<T, size> load(const Operand<const T, Rank>& from) const {
    const T* first = from.address(at);
    Array<T, size> tile;
    if constexpr (How == Access::transposed) {
      // Turning the tile costs nothing: it only renames registers.
      UNROLL for (int e = 0; e < VectorWidth; ++e) {
        const auto column = load_vector<Rows>(first + e * from.stride(Rank - 1));
        UNROLL for (int row = 0; row < Rows; ++row) tile[row * VectorWidth + e] = column[row];
      }
    } else {
      UNROLL for (int row = 0; row < Rows; ++row) {
        const auto line = load_elements<How, VectorWidth>(first + (Repeats ? 0 : row * row_stride(from)),
                                                          from.stride(Rank - 1), count);
        UNROLL for (int e = 0; e < VectorWidth; ++e) tile[row * VectorWidth + e] = line[e];
      }
    }
    return tile;
  }

  template <Access How, class T>
  RABBET_INLINE void store(const Operand<T, Rank>& to, const Array<T, size>& tile) const {
    UNROLL for (int row = 0; row < Rows; ++row) {
      Array<T, VectorWidth> line;
      UNROLL for (int e = 0; e < VectorWidth; ++e) line[e] = tile[row * VectorWidth + e];
      store_elements<How>(to.address(at) + row * row_stride(to), to.stride(Rank - 1), count, line);
    }
  }

  /// Runs one of fetch.cuh's operations: with vector loads if it allows them, else element by element.
  template <bool Vectorized, class Fetch, class... Extra>
  RABBET_INLINE auto fetch(const Fetch& operation, Extra... extra) const {
    if constexpr (Vectorized) {
      return operation.template fetch<VectorWidth>(at, extra...);
    } else {
      Array<typename Fetch::Result, VectorWidth> result{};
      Coords<Rank> one = at;
      UNROLL for (int e = 0; e < VectorWidth; ++e, ++one[Rank - 1]) {
        if (e < count) result[e] = operation.template fetch<1>(one, extra...)[0];
      }
      return result;
    }
  }

 private:
  template <class T>
  RABBET_INLINE static Index row_stride(const Operand<T, Rank>& operand) {
    return Rows > 1 ? operand.stride(Rank - 2) : 0;
  }
};

/// Consecutive threads take consecutive tiles of one row.
template <int Rank, int VectorWidth, int Rows>
struct FlatTiling {
  IndexSpace<Rank> tiles;
  i64 width, backward;

  template <class Body>
  RABBET_INLINE void run(Body body) const {
    const Index block = Rows > 1 && backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Index position = block * map_threads + threadIdx.x;
    if (position >= Index(tiles.count)) return;
    Coords<Rank> at = tiles.coords(position);
    at[Rank - 1] *= VectorWidth;
    if constexpr (Rows > 1) at[Rank - 2] *= Rows;
    // Two calls, so that the usual one knows its count and has no branches.
    const Index left = Index(width) - at[Rank - 1];
    if (Rank > 1 || VectorWidth == 1 || left >= VectorWidth)
      body(Tile<Rank, VectorWidth, Rows>{at, VectorWidth});
    else
      body(Tile<Rank, VectorWidth, Rows>{at, int(left)});
  }
};

/// For operands that run along different axes. A block takes 16 x 16 tiles and a warp 8 x 4, so that each access fills
/// whole sectors in either direction, with no trip through shared memory.
template <int Rank, int VectorWidth, int Rows>
struct SquareTiling {
  IndexSpace<Rank> tiles;
  i64 width, height;

  template <class Body>
  RABBET_INLINE void run(Body body) const {
    const int lane = lane_index(), warp = warp_index();
    Coords<Rank> at = tiles.coords(blockIdx.x);
    at[Rank - 1] = (at[Rank - 1] * square_side + warp % 2 * 8 + lane % 8) * VectorWidth;
    at[Rank - 2] = (at[Rank - 2] * square_side + warp / 2 * 4 + lane / 8) * Rows;
    if (at[Rank - 1] < Index(width) && at[Rank - 2] < Index(height))
      body(Tile<Rank, VectorWidth, Rows>{at, VectorWidth});
  }
};
