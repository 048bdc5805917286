// What a GEMM of 8-bit codes has of its own: its wgmma, FP8's mainloop, and the order of its weights.
#pragma once

#include "backends/cuda/codegen/device/codes.cuh"
#include "backends/cuda/hopper/device/epilogue.cuh"
#include "backends/cuda/hopper/device/prologue.cuh"

// clang-format off
#define WGMMA_CODES(A, B, types, kind, signs, N, acc, o1, o2, o3, o4, o5, o6)                                          \
  template <>                                                                                                          \
  struct Wgmma<Codes<A, B>, N> {                                                                                       \
    using Sums = Array<Sum<Codes<A, B>>, N / 2>;                                                                       \
    RABBET_INLINE static void mma_async(Sums& d, SmemDescriptor<false> a, SmemDescriptor<false> b, bool adds = true) { \
      asm volatile("{.reg .pred p; setp.ne.u32 p, %" #o3 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k32." types      \
                   " {" acc "}, %" #o1 ", %" #o2 ", p" signs "}"                                                       \
                   : ACC_##N(kind, 0) : "l"(a.descriptor()), "l"(b.descriptor()), "r"(u32(adds)));                     \
    }                                                                                                                  \
    RABBET_INLINE static void mma_async(Sums& d, const Array<u32, 4>& a, SmemDescriptor<false> b) {                    \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32." types                                                 \
                   " {" acc "}, {%" #o1 ",%" #o2 ",%" #o3 ",%" #o4 "}, %" #o5 ", 1" signs                              \
                   : ACC_##N(kind, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));              \
    }                                                                                                                  \
  };
#define WGMMA_INTEGERS(unused, N, acc, ...)                                                                            \
  WGMMA_CODES(i8, i8, "s32.s8.s8", "+r", ";", N, acc, __VA_ARGS__)                                                     \
  WGMMA_CODES(i8, u8, "s32.s8.u8", "+r", ";", N, acc, __VA_ARGS__)                                                     \
  WGMMA_CODES(u8, i8, "s32.u8.s8", "+r", ";", N, acc, __VA_ARGS__)                                                     \
  WGMMA_CODES(u8, u8, "s32.u8.u8", "+r", ";", N, acc, __VA_ARGS__)
#define WGMMA_FP8(T, N, acc, ...) WGMMA_CODES(T, T, "f32.e4m3.e4m3", "+f", ", 1, 1;", N, acc, __VA_ARGS__)
EVERY_WIDTH(WGMMA_INTEGERS, void)
EVERY_WIDTH(WGMMA_FP8, f8e4m3)
// clang-format on

/// FP8's mainloop, which stands where a prologue would. While one warpgroup adds up its partial sums, another keeps the
/// tensor cores busy.
struct PromotingMainloop : NoPrologue {
  template <class Config, class Callback>
  RABBET_INLINE void mainloop(Pipeline<Config>& pipeline, typename Config::Tile& acc, u32 warp, TileCoord, u32 begin,
                              u32 end, Callback on_last_issued) const {
    constexpr u32 width = Config::n > 192 ? 128 : Config::n, across = Config::n / width;
    constexpr u32 parts = Config::m_tiles * across;
    using Mma = Wgmma<typename Config::T, width>;
    Accumulators<width> partial{};
    __builtin_assume(begin < end);
    NO_UNROLL for (u32 k_tile = begin; k_tile < end; ++k_tile, pipeline.advance()) {
      const auto stage = SmemDescriptor<false>::at(pipeline.stage());
      pipeline.consumer_wait();
      UNROLL for (u32 part = 0; part < parts; ++part) {
        const u32 m_tile = part / across, column = part % across * width;
        const auto a = stage.after((Config::first_m_tile(warp) + m_tile) * wgmma_m * box_row_bytes);
        const auto b = stage.after(Config::a_bytes + column * box_row_bytes);
        fence_operand(partial);
        wgmma_fence();
        Mma::mma_async(partial, a, b, false);
        UNROLL for (u32 k = 1; Config::k_steps(0) >> k != 0; ++k) Mma::mma_async(partial, a.at_k(k), b.at_k(k));
        wgmma_commit_group();
        if (part + 1 == parts && k_tile + 1 == end) on_last_issued();
        wgmma_wait_group<0>();
        fence_operand(partial);
        if (part + 1 == parts) pipeline.consumer_release(pipeline.empty());
        UNROLL for (u32 i = 0; i < width / 2; ++i) acc[m_tile][column / 2 + i] += partial[i];
      }
    }
  }
};

/// A lane's accumulators hold two of each 8 columns. In this order of B's columns, they are `run` adjacent ones.
RABBET_INLINE u32 column_in_runs(u32 place, u32 run) {
  return place / (4 * run) * 4 * run + place % 8 / 2 * run + place % (4 * run) / 8 * 2 + place % 2;
}

/// A thread packs 16 bytes. Columns past the end repeat the last.
RABBET_INLINE void pack_codes(const CodeWeightsParams& p, uint4* to) {
  const u32 own = blockIdx.x * blockDim.x + threadIdx.x;
  if (own >= p.vectors.count) return;
  const auto [place, line, pair, half, vector] = p.vectors.coords(own).elements;
  const u32 pixels = p.vectors.sizes[3].value, column = min(column_in_runs(place, p.run), pixels * p.columns - 1);
  const u32 tap = pixels * pair + half - column / p.columns - p.skipped_taps;
  const uint4* from = reinterpret_cast<const uint4*>(p.from.data + column % p.columns * p.from.stride(0));
  to[own] = tap < p.taps ? from[(line * p.taps + tap) * p.vectors.sizes[4].value + vector] : uint4{};
}

/// Where TMA cannot store: a warp's stores straight from registers, a run of one row at a time. The residuals of the
/// first `Ahead` runs of each row come into registers during the mainloop.
template <class Epilogue, u32 MTiles, u32 N, u32 Run, u32 Ahead>
class RunStore {
 public:
  RABBET_INLINE explicit RunStore(const Epilogue& epilogue) : epilogue_(epilogue) {}

  RABBET_INLINE void load_residual(TileCoord first) {
    UNROLL for (u32 i = 0; i < Ahead * rows; ++i) ahead_[i] = residual(first, i);
  }

  RABBET_INLINE void prefetch_residual(TileCoord first) const { prefetch_rows<MTiles, N>(epilogue_, first); }

  /// All stores come last, so that the rows can share what the operation loads for a column.
  template <class Op, class Tile>
  RABBET_INLINE bool run(Op op, const Tile& acc, TileCoord first) const {
    using Part = decltype(op({}, 0, 0));
    Array<Array<Word<sizeof(Part)>, parts>, runs * rows> results;
    UNROLL for (u32 i = 0; i < runs * parts * rows; ++i) {
      const u32 row = i % rows, part = i / rows % parts, unit = i / rows / parts * rows + row;
      Array<typename Epilogue::Sum, width> sums;
      UNROLL for (u32 e = 0; e < width; ++e) sums[e] =
          acc[row / 2][(unit / rows * Run + part * width + e) / 2 * 4 + row % 2 * 2 + e % 2];
      const Residuals own = unit < Ahead * rows ? ahead_[unit % (Ahead * rows)] : residual(first, unit);
      TileCoord at = place(first, unit);
      at.column += part * width;
      results[unit][part] = bits_as<Word<sizeof(Part)>>(
          epilogue_.apply(op, sums, at, bits_as<Array<Array<Residual, width>, parts>>(own)[part]));
    }
    UNROLL for (u32 i = 0; i < runs * rows; ++i) epilogue_.template store_bits<Run>(place(first, i), results[i]);
    return false;
  }

 private:
  static constexpr u32 runs = N / (4 * Run), rows = 2 * MTiles, width = Run < 4 ? Run : 4, parts = Run / width;
  using Residual = typename Epilogue::Residual;
  using Bits = Word<Run * sizeof(Residual)>;
  using Residuals = Array<Bits, Run * sizeof(Residual) / sizeof(Bits)>;

  RABBET_INLINE static TileCoord place(TileCoord first, u32 unit) {
    const u32 row = unit % rows;
    return {first.batch, first.row + row / 2 * wgmma_m + row % 2 * 8 + lane_index() / 4,
            first.column + (unit / rows * 4 + lane_index() % 4) * Run};
  }

  /// In whole registers: to unpack them, a thread would have to wait for them.
  RABBET_INLINE Residuals residual(TileCoord first, u32 unit) const {
    const TileCoord at = place(first, unit);
    if (!Epilogue::has_residual || !epilogue_.holds(at)) return {};
    return load_vector<sizeof(Residuals) / sizeof(Bits)>(reinterpret_cast<const Bits*>(epilogue_.residual_address(at)));
  }

  const Epilogue& epilogue_;
  Array<Residuals, Ahead * rows> ahead_{};
};
