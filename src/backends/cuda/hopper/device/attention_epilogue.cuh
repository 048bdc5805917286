// Self-attention over a short sequence, as the epilogue of the GEMM that projects it. A tile is all the tokens of one
// sequence, by the same 64 columns of Q, K and V. The queries stay in registers, and none of the three reaches memory.
#pragma once

#include "backends/cuda/hopper/device/attention_output.cuh"
#include "backends/cuda/hopper/device/pipeline.cuh"

/// `Q`, `K` and `V` say which third of the GEMM each is. `Bias` is the GEMM's, and `Mask` is added to the scores.
template <class T, class Bias, u32 Q, u32 K, u32 V, u32 HeadSize, bool ZeroForNan, bool Counted, class Mask,
          Access MaskAccess, bool MaskIsAlike, bool MaskFills>
struct AttentionEpilogue : AttentionEpilogueParams<T, Bias, Mask> {
  using Params = AttentionEpilogueParams<T, Bias, Mask>;
  using Projections = Accumulators<3 * box_columns>;

  template <int MTiles>
  RABBET_INLINE void init(Array<Projections, MTiles>& acc, u32 first_column) const {
    acc = {};
    if constexpr (!is_same<Bias, void>) {
      UNROLL for (u32 i = 0; i < 3 * box_columns / 2; i += 4) {
        const u32 column = first_column + i / 32 * Params::width + i % 32 * 2 + lane_index() % 4 * 2;
        const auto pair = load_vector<2>(Params::bias + column);
        UNROLL for (u32 k = 0; k < 4 * MTiles; ++k) acc[k / 4][i + k % 4] = to_compute(pair[k % 2]);
      }
    }
  }

  /// The warps of a tile share their buffers: the keys, and then the values.
  template <class Config>
  class Store {
   public:
    RABBET_INLINE Store(const Params& params, u32 buffers)
        : p_(params),
          side_(uniform(warp_index()) / Config::tile_warps),
          keys_(buffers + side_ * 2 * box_bytes),
          count_(Counted ? uniform(*params.count) : params.m) {}  // a length is there before the wait

    RABBET_INLINE void load_residual(TileCoord) const {}

    RABBET_INLINE bool run(bool, const typename Config::Tile& acc, TileCoord first) const {
      Array<Array<Array<u32, 4>, box_columns / mma_k>, Config::m_tiles> queries;
      const auto row_of = [&](u32 m_tile) { return first.row + m_tile * wgmma_m + lane_index() / 4; };
      bar_sync<Config::tile_warps>(1 + side_);  // the last tile's products have read the buffers
      UNROLL for (u32 m_tile = 0; m_tile < Config::m_tiles; ++m_tile) {
        const u32 own_rows = keys_ + (first.row + m_tile * wgmma_m) * box_row_bytes;
        UNROLL for (u32 j = 0; j < 4; ++j) {
          queries[m_tile][j] = fragment(acc[m_tile], Q, j);
          stmatrix_x4(matrix_row(own_rows, j), fragment(acc[m_tile], K, j));
          Array<u32, 4> values = fragment(acc[m_tile], V, j);
          // A NaN past the last token would outlast a weight of 0.
          UNROLL for (u32 i = 0; i < 4; ++i) values[i] = row_of(m_tile) + i % 2 * 8 < count_ ? values[i] : 0;
          stmatrix_x4(matrix_row(own_rows + box_bytes, j), values);
        }
      }
      fence_proxy_async();
      bar_sync<Config::tile_warps>(1 + side_);
      NO_UNROLL for (u32 m_tile = 0; m_tile < Config::m_tiles; ++m_tile, queries[0] = queries[Config::m_tiles - 1]) {
        UNROLL for (u32 column = 0; column < box_columns; column += HeadSize) {
          const Coords<2> head{Index(first.batch), Index((first.column + column) / HeadSize)};
          // Two calls, so that a whole tile knows its count and has no branches.
          count_ == keys ? attend(queries[0], column, head, row_of(m_tile), keys)
                         : attend(queries[0], column, head, row_of(m_tile), count_);
        }
      }
      return true;
    }

   private:
    static constexpr int keys = Config::m;
    static constexpr u32 box_bytes = keys * box_row_bytes;

    RABBET_INLINE static Array<u32, 4> fragment(const Projections& acc, u32 third, u32 j) {
      const f32* values = &acc[third * box_columns / 2 + 8 * j];
      Array<u32, 4> pairs;
      UNROLL for (u32 i = 0; i < 4; ++i) pairs[i] = cvt_rn_x2<T>(values[2 * i], values[2 * i + 1]);
      return pairs;
    }

    /// For the head from `column` on. The second product takes all 64 columns, of which it keeps its own.
    template <class Queries>
    RABBET_INLINE void attend(Queries& queries, u32 column, const Coords<2>& head, u32 row, int count) const {
      Accumulators<keys> logits{};
      fence_operand(logits), fence_operand(queries);
      wgmma_fence();
      UNROLL for (u32 j = column / mma_k; j < (column + HeadSize) / mma_k; ++j)
          Wgmma<T, keys>::mma_async(logits, queries[j], SmemDescriptor<false>::at(keys_).at_k(j));
      wgmma_commit_group();
      TileBias<keys, Mask, MaskAccess, MaskIsAlike, MaskFills> mask{};
      const auto lines = bias_lines(p_.mask, p_.mask.offset(head), row, p_.m, 0);
      constexpr bool has_room = sizeof mask <= 128;  // to hold all of it through the wait
      if (has_room) mask.load(lines, p_.mask.stride(3), count);
      wgmma_wait_group<0>();
      fence_operand(logits), fence_operand(queries);
      if (!has_room) mask.load(lines, p_.mask.stride(3), count);

      OnlineSoftmax<T, ZeroForNan> softmax;
      auto scores = bits_as<Scores<keys>>(logits);
      Weights<keys> weights = softmax.weigh(scores, p_.scale, mask, true, count, [](Array<f32, 2>) {});
      Accumulators<box_columns> output{};
      fence_operand(weights), fence_operand(output);
      wgmma_fence();
      UNROLL for (u32 part = 0; part < keys / mma_k; ++part) Wgmma<T, box_columns>::mma_async(
          output, weights[part], SmemDescriptor<true>::at(keys_ + box_bytes).at_k(part));
      wgmma_commit_group();
      wgmma_wait_group<0>();
      fence_operand(weights), fence_operand(output);
      store_head<HeadSize>(&output[column / 2], softmax, p_.out.data + p_.out.offset(head), p_.out.stride(2), row, p_.m,
                           [](const Array<T, 4>& four, int) { return four; });
    }

    const Params& p_;
    u32 side_, keys_, count_;
  };
};
