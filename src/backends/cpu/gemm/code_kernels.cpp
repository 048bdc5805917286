#include "backends/cpu/gemm/code_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gemm/code_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "backends/cpu/gemm/register_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace rabbet::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<float> floats;
constexpr hn::ScalableTag<std::int32_t> words;
using Floats = hn::Vec<hn::ScalableTag<float>>;
constexpr int64_t width = 2 * lanes<float>;

/// Walks along a panel. `half` is the first or the second vector of its columns.
template <int bits>
class CodeReader {
 public:
  static constexpr int codes_in_word = 32 / bits;

  HWY_INLINE CodeReader(const void* panel, bool has_zeros)
      : next_(static_cast<const float*>(panel)), has_zeros_(has_zeros) {}

  HWY_INLINE void begin_run() {
    scales_ = take_row();
    if (!has_zeros_) return;
    const float* zeros = take_row();
    zeros_[0] = hn::LoadU(floats, zeros);
    zeros_[1] = hn::LoadU(floats, zeros + lanes<float>);
  }

  HWY_INLINE void begin_word() {
    const auto* row = reinterpret_cast<const std::int32_t*>(take_row());
    codes_[0] = hn::LoadU(words, row);
    codes_[1] = hn::LoadU(words, row + lanes<float>);
  }

  /// The word's next codes, less their zeros.
  HWY_INLINE Floats take(int half) {
    const auto codes = hn::And(codes_[half], hn::Set(words, (1 << bits) - 1));
    codes_[half] = hn::ShiftRight<bits>(codes_[half]);
    return hn::ConvertTo(floats, codes) - zeros_[half];
  }

  HWY_INLINE Floats scales(int half) const { return hn::LoadU(floats, scales_ + half * lanes<float>); }

 private:
  HWY_INLINE const float* take_row() {
    // In a network the weights come from main memory, and the processor's own prefetching stops at each page.
    for (int64_t line = 0; line < width; line += 16) __builtin_prefetch(next_ + line + 512);
    next_ += width;
    return next_ - width;
  }

  const float* next_;
  bool has_zeros_;
  const float* scales_ = nullptr;
  Floats zeros_[2] = {hn::Set(floats, 1 << (bits - 1)), hn::Set(floats, 1 << (bits - 1))};
  hn::Vec<hn::ScalableTag<std::int32_t>> codes_[2] = {};
};

template <int bits, int rows>
void multiply_codes(const PanelProduct& product, const CodeLayout& layout) {
  // One row takes turns between two sums, so that it does not wait on its own.
  constexpr int turns = rows == 1 ? 2 : 1;
  CodeReader<bits> reader(product.panel, layout.has_zeros);
  const int64_t pitch = product.a_pitch;
  const auto* a = static_cast<const float*>(product.a);
  Sums<float, rows> sums;
  start_sums<float, rows>(sums, product, 0);
  for (const float* const end = a + product.depth; a != end;) {
    reader.begin_run();
    Sums<float, rows * turns> unscaled;
    clear<float, rows * turns>(unscaled);
    for (const float* const run_end = a + layout.run; a != run_end; a += reader.codes_in_word) {
      reader.begin_word();
#pragma GCC unroll 4
      for (int k = 0; k < reader.codes_in_word; k += turns) {
#pragma GCC unroll 2
        for (int turn = 0; turn < turns; ++turn) {
          const Floats left = reader.take(0);
          const Floats right = reader.take(1);
#pragma GCC unroll 4
          for (int row = 0; row < rows; ++row) {
            const Floats factor = hn::Set(floats, a[row * pitch + k + turn]);
            unscaled[row + turn][0] = hn::MulAdd(factor, left, unscaled[row + turn][0]);
            unscaled[row + turn][1] = hn::MulAdd(factor, right, unscaled[row + turn][1]);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * rows; ++i) {
      const Floats sum = turns == 2 ? unscaled[0][i % 2] + unscaled[turns - 1][i % 2] : unscaled[i / 2][i % 2];
      sums[i / 2][i % 2] = hn::MulAdd(sum, reader.scales(i % 2), sums[i / 2][i % 2]);
    }
  }
  finish_sums<float, rows>(sums, product, 0);
}

template <int bits>
void unpack_codes(const void* panel, const CodeLayout& layout, int64_t runs, float* to) {
  CodeReader<bits> reader(panel, layout.has_zeros);
  for (const int64_t run_words = layout.words(); runs > 0; --runs) {
    reader.begin_run();
    const Floats left = reader.scales(0);
    const Floats right = reader.scales(1);
    for (int64_t word = 0; word < run_words; ++word) {
      reader.begin_word();
#pragma GCC unroll 8
      for (int k = 0; k < reader.codes_in_word; ++k, to += width) {
        hn::StoreU(reader.take(0) * left, floats, to);
        hn::StoreU(reader.take(1) * right, floats, to + lanes<float>);
      }
    }
  }
}

template <int bits>
constexpr std::array by_rows{multiply_codes<bits, 1>, multiply_codes<bits, 2>, multiply_codes<bits, 3>,
                             multiply_codes<bits, few_code_rows>};

void multiply(const PanelProduct& product, const CodeLayout& layout) {
  (layout.bits == 2 ? by_rows<2> : layout.bits == 4 ? by_rows<4> : by_rows<8>)[product.rows - 1](product, layout);
}

void unpack(const void* panel, const CodeLayout& layout, int64_t runs, float* to) {
  (layout.bits == 2 ? unpack_codes<2> : layout.bits == 4 ? unpack_codes<4> : unpack_codes<8>)(panel, layout, runs, to);
}

}  // namespace

const CodeKernels* code_table() {
  static constexpr CodeKernels table{multiply, unpack};
  return &table;
}

}  // namespace rabbet::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rabbet::detail::cpu {

HWY_EXPORT(code_table);

const CodeKernels& code_kernels() { return *HWY_DYNAMIC_DISPATCH(code_table)(); }

}  // namespace rabbet::detail::cpu
#endif
