#include "backends/cpu/gemm/byte_kernels.h"

#include <cstring>

// No other file gains from VNNI.
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (RABBET_UNUSED_TARGETS & ~HWY_AVX3_DL)

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gemm/byte_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "backends/cpu/gemm/register_tiles.h"

#undef RABBET_HAS_QUADS
#if HWY_MAJOR * 100 + HWY_MINOR >= 102 && (HWY_TARGET == HWY_AVX3_DL || HWY_TARGET == HWY_NEON_BF16)
#define RABBET_HAS_QUADS
#endif

HWY_BEFORE_NAMESPACE();
namespace rabbet::detail::cpu::HWY_NAMESPACE {
namespace {

using std::int32_t;

constexpr hn::ScalableTag<int32_t> words;
using Words = hn::Vec<hn::ScalableTag<int32_t>>;

// The ways to multiply a run of a, which fills a word, with a run of each of a vector of columns. `more` is for
// instruction sets that need a second vector of sums.

#if HWY_TARGET == HWY_SCALAR
template <class B>
struct Pairs {
  using Left = std::int16_t;
  using Right = B;

  HWY_INLINE static const B* load(const B* b) { return b; }
  HWY_INLINE static void add(Words a, const B* b, Words& sum, Words& /*more*/) {
    const auto pair = __builtin_bit_cast(std::array<Left, 2>, hn::GetLane(a));
    sum += hn::Set(words, pair[0] * b[0] + pair[1] * b[1]);
  }
  HWY_INLINE static Words total(Words sum, Words /*more*/) { return sum; }
};
#else
/// In 16 bits. The instruction of AVX2 that takes bytes adds each two products in 16 bits, where they can saturate.
template <class B>
struct Pairs {
  using Left = std::int16_t;
  using Right = B;
  using Tag = hn::ScalableTag<Left>;

  HWY_INLINE static hn::Vec<Tag> load(const B* b) { return hn::PromoteTo(Tag(), hn::LoadU(hn::Rebind<B, Tag>(), b)); }
  HWY_INLINE static void add(Words a, hn::Vec<Tag> b, Words& sum, Words& more) {
    sum = hn::ReorderWidenMulAccumulate(words, hn::BitCast(Tag(), a), b, sum, more);
  }
  HWY_INLINE static Words total(Words sum, Words more) { return hn::RearrangeToOddPlusEven(sum, more); }
};
#endif

#ifdef RABBET_HAS_QUADS
/// By the dot products of VNNI or NEON.
template <class A, class B>
struct Quads {
  using Left = A;
  using Right = B;
  using Tag = hn::ScalableTag<B>;

  HWY_INLINE static hn::Vec<Tag> load(const B* b) { return hn::LoadU(Tag(), b); }
  HWY_INLINE static void add(Words quad, hn::Vec<Tag> b, Words& sum, Words& /*more*/) {
    const auto a = hn::BitCast(hn::ScalableTag<A>(), quad);
    if constexpr (std::is_signed_v<B>) {
      sum = hn::SumOfMulQuadAccumulate(words, a, b, sum);
    } else if constexpr (std::is_signed_v<A>) {
      sum = hn::SumOfMulQuadAccumulate(words, b, a, sum);
    } else {
      constexpr hn::ScalableTag<std::uint32_t> naturals;
      sum = hn::BitCast(words, hn::SumOfMulQuadAccumulate(naturals, a, b, hn::BitCast(naturals, sum)));
    }
  }
  HWY_INLINE static Words total(Words sum, Words /*more*/) { return sum; }
};

/// VNNI takes one operand of each sign.
template <class A, class B>
using Best = std::conditional_t<HWY_ARCH_X86 && std::is_same_v<A, B>, Pairs<B>, Quads<A, B>>;
#else
template <class A, class B>
using Best = Pairs<B>;
#endif

template <class Way>
struct ByteTile {
  using Left = Way::Left;
  static constexpr int64_t run = sizeof(int32_t) / sizeof(Left);
  static constexpr int64_t width = 2 * lanes<int32_t>;
  static constexpr int64_t step_bytes = run * width;

  template <int rows>
  HWY_INLINE static void multiply(const PanelProduct& product, int64_t first_row, Prefetch& prefetch) {
    const int64_t pitch = product.a_pitch;
    const Left* a = static_cast<const Left*>(product.a) + first_row * pitch;
    const auto* b = static_cast<const Way::Right*>(product.panel);
    Sums<int32_t, rows> sums;
    Sums<int32_t, rows> more;
    clear<int32_t, rows>(more);
    start_sums<int32_t, rows>(sums, product, first_row);

    // Unrolled, its additions are regrouped until the sums spill.
#pragma GCC unroll 1
    for (const Left* const end = a + product.depth; a < end; a += run) {
      const auto left = Way::load(b);
      const auto right = Way::load(b + step_bytes / 2);
      __builtin_prefetch(prefetch.address, 0, 2);
#pragma GCC unroll 8
      for (int row = 0; row < rows; ++row) {
        int32_t factors = 0;
        std::memcpy(&factors, a + row * pitch, sizeof factors);
        Way::add(hn::Set(words, factors), left, sums[row][0], more[row][0]);
        Way::add(hn::Set(words, factors), right, sums[row][1], more[row][1]);
      }
      b += step_bytes;
      prefetch.address += prefetch.step;
    }

#pragma GCC unroll 12
    for (int i = 0; i < 2 * rows; ++i) sums[i / 2][i % 2] = Way::total(sums[i / 2][i % 2], more[i / 2][i % 2]);
    finish_sums<int32_t, rows>(sums, product, first_row);
  }

  static void interleave(void* panel, int64_t runs) {
    for (auto* to = static_cast<std::uint8_t*>(panel); runs > 0; --runs, to += step_bytes) {
      std::uint8_t rows[run][width];
      std::memcpy(rows, to, sizeof rows);
#pragma omp simd
      for (int64_t column = 0; column < width; ++column) {
#pragma GCC unroll 4
        for (int64_t row = 0; row < run; ++row) to[column * run + row] = rows[row][column];
      }
    }
  }
};

template <class A, class B>
ByteKernel kernel_on() {
  using Tile = ByteTile<Best<A, B>>;
  return {{Tile::width, multiply_panel<Tile>}, dtype_of<typename Tile::Left>(), Tile::run, Tile::interleave};
}

}  // namespace

ByteKernel choose_byte_kernel(DType left, DType right) {
  using std::int8_t, std::uint8_t;
  if (left == DType::i8) return right == DType::i8 ? kernel_on<int8_t, int8_t>() : kernel_on<int8_t, uint8_t>();
  return right == DType::i8 ? kernel_on<uint8_t, int8_t>() : kernel_on<uint8_t, uint8_t>();
}

}  // namespace rabbet::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rabbet::detail::cpu {

HWY_EXPORT(choose_byte_kernel);

ByteKernel byte_kernel(DType left, DType right) { return HWY_DYNAMIC_DISPATCH(choose_byte_kernel)(left, right); }

}  // namespace rabbet::detail::cpu
#endif
