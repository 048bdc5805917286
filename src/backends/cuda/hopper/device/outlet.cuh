// From sums to memory. Each warp finishes and stores its own rows, so the epilogue needs no barrier between warps.
#pragma once

#include "backends/cuda/codegen/device/warp_mma.cuh"
#include "backends/cuda/hopper/device/pipeline.cuh"

/// The ends of an epilogue. `Bias` is void if there is none. If the epilogue `Loads` anything else, it is asked only
/// about places that exist.
template <class T, class Result, class Bias, bool HasResidual, bool Loads, Exit How>
struct Outlet {
  static constexpr bool has_residual = HasResidual;
  static constexpr Exit how = How;

  TensorMap result_map, residual_map;
  Operand<Result, 1> result;  ///< With the rows of all planes in one run.
  Operand<const T, 1> residual;
  const Bias* bias;
  i64 rows, columns;  ///< Of one plane.

  RABBET_INLINE bool holds(Corner at) const { return at.row < u32(rows) && at.column < u32(columns); }
  RABBET_INLINE Index flat_row(Corner at) const { return at.plane * u32(rows) + at.row; }

  /// Starting the sums at the bias takes its load off the epilogue's critical path. Columns past the end repeat the
  /// last, since a test for each would keep the loads from going out together.
  template <int Values, int Slabs>
  RABBET_INLINE void start(Pack<Pack<f32, Values>, Slabs>& sums, u32 first_column, bool at_bias = true) const {
    sums = {};
    if constexpr (!is_same<Bias, void>) {
      if (!at_bias) return;
      UNROLL for (int i = 0; i < Values; i += 4) {
        const u32 column = first_column + 2 * i + lane_index() % 4 * 2, last = u32(columns) - 1;
        const auto pair = How == Exit::scalars ? Pack<Bias, 2>{bias[min(column, last)], bias[min(column + 1, last)]}
                                               : load_vector<2>(bias + min(column, last - 1));
        UNROLL for (int k = 0; k < 4 * Slabs; ++k) sums[k / 4][i + k % 4] = widen(pair[k % 2]);
      }
    }
  }

  template <int N, class Epilogue>
  RABBET_INLINE Pack<Result, N> finish(Epilogue epilogue, const Pack<f32, N>& sums, Corner at,
                                       const Pack<T, N>& addend) const {
    if (Loads) at.row = min(at.row, u32(rows) - 1), at.column = min(at.column, u32(columns) - N);
    return epilogue(sums, flat_row(at), at.column, addend);
  }

  template <int N>
  RABBET_INLINE void store(Corner at, const Pack<Result, N>& values) const {
    if (!holds(at)) return;
    Result* to = result.data + flat_row(at) * result.stride(0) + at.column;
    if constexpr (How == Exit::scalars)
      store_lanes<Access::strided>(to, 1, u32(columns) - at.column, values);
    else
      store_vector(to, values);
  }
};

/// A warp's way to an outlet, in chunks of 16 rows by 64 columns. Each passes through one of its `Buffers`, where it
/// takes the place of its residual.
template <class T, class Out, u32 Slabs, u32 Columns, u32 Buffers>
class Drain {
 public:
  static constexpr u32 across = Columns / box_columns, chunks = Slabs * across;
  static constexpr u32 bytes = Buffers * chunk_bytes;
  /// Four left operands for another multiplication, as it happens.
  using Chunk = Pack<Pack<u32, 4>, box_columns / mma_depth>;

  RABBET_INLINE Drain(const Out& outlet, u32 buffers, Barrier landed)
      : outlet_(outlet), buffers_(buffers), landed_(landed) {
    static_assert(Out::has_residual ? Buffers == chunks : Buffers == 0 || chunks % Buffers == 0);
    if (!elect()) return;
    if (Out::how == Exit::boxes) outlet.result_map.prefetch_descriptor();
    if (Out::has_residual) outlet.residual_map.prefetch_descriptor();
  }

  /// Shared memory must outlive the stores that read it.
  RABBET_INLINE ~Drain() {
    if ((Out::how == Exit::boxes || Out::how == Exit::runs) && elect()) await_store_reads<0>();
  }

  /// `first` is the warp's first element of a tile, here and below.
  RABBET_INLINE void request_residual(Corner first) const {
    if (!Out::has_residual) return;
    if (Out::how != Exit::boxes) __syncwarp();
    if (elect()) {
      await_store_reads<0>();
      landed_.arrive_and_expect(bytes);
      UNROLL for (u32 c = 0; c < chunks; ++c) outlet_.residual_map.load(buffer(c), landed_, corner(first, c));
    }
    __syncwarp();
  }

  RABBET_INLINE void prefetch_residual(Corner first) const {
    if (Out::has_residual && elect()) {
      UNROLL for (u32 c = 0; c < chunks; ++c) outlet_.residual_map.prefetch(corner(first, c));
    }
    __syncwarp();
  }

  /// Returns the results too, if they have the operands' type.
  template <class Epilogue>
  RABBET_INLINE Pack<Chunk, chunks> finish(Epilogue epilogue, const Pack<Sums<Columns>, Slabs>& sums, Corner first) {
    if (Out::has_residual) landed_.wait(parity_);
    parity_ ^= 1;
    if constexpr (Out::how == Exit::runs) {
      if (elect()) await_store_reads<0>();
      __syncwarp();
    }
    Pack<Chunk, chunks> results{};
    UNROLL for (u32 c = 0; c < chunks; ++c) {
      const Corner at = corner(first, c);
      if (outlet_.holds(at))
        results[c] = finish_chunk(epilogue, &sums[c / across][c % across * box_columns / 2], at, c);
      if (Out::how == Exit::boxes && elect()) close_store_group();  // even an empty one, since they are counted
      if (Out::how == Exit::runs && c % across == across - 1) store_run(c / across, corner(first, c / across * across));
    }
    return results;
  }

 private:
  RABBET_INLINE u32 buffer(u32 c) const { return buffers_ + c % (Buffers > 0 ? Buffers : 1) * chunk_bytes; }
  RABBET_INLINE static Corner corner(Corner first, u32 c) {
    return {first.plane, first.row + c / across * slab_rows, first.column + c % across * box_columns};
  }

  /// A slab's rows lie in its chunks' buffers as they do in memory.
  RABBET_INLINE void store_run(u32 slab, Corner at) const {
    show_writes_to_copies();
    __syncwarp();
    if (!outlet_.holds(at) || !elect()) return;
    const u32 columns = outlet_.columns, rows = min(u32(outlet_.rows) - at.row, u32(warp_rows));
    store_bytes(outlet_.result.data + outlet_.flat_row(at) * columns, buffer(slab * across),
                rows * columns * sizeof(T));
    close_store_group();
  }

  template <class Epilogue>
  RABBET_INLINE Chunk finish_chunk(Epilogue epilogue, const f32* sums, Corner at, u32 c) const {
    const u32 lane = lane_index();
    Chunk chunk{};
    if constexpr (Out::has_residual) {
      UNROLL for (u32 j = 0; j < 4; ++j) chunk[j] = load_matrices<false>(matrix_row(buffer(c), j));
    } else if constexpr (Out::how == Exit::boxes) {
      if (elect()) await_store_reads<Buffers - 1>();
      __syncwarp();
    }
    UNROLL for (u32 j = 0; j < 4; ++j) {
      UNROLL for (u32 i = 0; i < 4; ++i) {
        const Corner spot{at.plane, at.row + i % 2 * 8 + lane / 4, at.column + 16 * j + i / 2 * 8 + lane % 4 * 2};
        const Pack<f32, 2> pair{sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]};
        const auto values = outlet_.finish(epilogue, pair, spot, bits_as<Pack<T, 2>>(chunk[j][i]));
        if constexpr (sizeof values == sizeof(u32)) chunk[j][i] = bits_as<u32>(values);
        if constexpr (Out::how == Exit::vectors || Out::how == Exit::scalars) outlet_.store(spot, values);
      }
      if constexpr (Out::how == Exit::boxes) store_matrices(matrix_row(buffer(c), j), chunk[j]);
      if (Out::how == Exit::runs && at.column + 16 * j < u32(outlet_.columns)) {
        const u32 element = lane % 16 * u32(outlet_.columns) + at.column + 16 * j + lane / 16 * 8;
        store_matrices(buffer(c / across * across) + element * sizeof(T), chunk[j]);
      }
    }
    if constexpr (Out::how == Exit::boxes) {
      show_writes_to_copies();
      __syncwarp();
      if (elect()) outlet_.result_map.store(buffer(c), at);
    }
    return chunk;
  }

  const Out& outlet_;
  u32 buffers_;
  Barrier landed_;
  u32 parity_ = 0;
};
