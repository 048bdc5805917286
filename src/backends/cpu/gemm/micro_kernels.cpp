#include "backends/cpu/gemm/micro_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gemm/micro_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace rabbet::detail::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
constexpr auto lanes = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<T>()));
constexpr int64_t cache_line = 64;

template <class Tag, class Vector>
HWY_INLINE void finish_and_store(Tag tag, Vector sum, const Finish& finish, int64_t column, hn::TFromD<Tag>* results,
                                 int64_t offset) {
  using T = hn::TFromD<Tag>;
  if (finish.bias != nullptr) sum += hn::LoadU(tag, static_cast<const T*>(finish.bias) + column);
  if (finish.addend != nullptr) sum += hn::LoadU(tag, static_cast<const T*>(finish.addend) + offset);
  // A comparison keeps NaN, where the processor's maximum would not.
  if (finish.relu) sum = hn::IfThenZeroElse(hn::Lt(sum, hn::Zero(tag)), sum);
  hn::StoreU(sum, tag, results + offset);
}

template <class T, class Vector, int rows>
HWY_INLINE void add_outer_product(Vector (&sums)[rows][2], const T* a, int64_t pitch, const T* b) {
  constexpr hn::ScalableTag<T> tag;
  const auto left = hn::LoadU(tag, b);
  const auto right = hn::LoadU(tag, b + lanes<T>);
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row) {
    const auto factor = hn::Set(tag, a[row * pitch]);
    sums[row][0] = hn::MulAdd(factor, left, sums[row][0]);
    sums[row][1] = hn::MulAdd(factor, right, sums[row][1]);
  }
}

/// Two vectors of each row stay in registers: with six rows that is 12 of AVX2's 16.
template <class T, int rows>
void multiply_rows(const PanelProduct& product, int64_t first_row, const char* prefetch) {
  constexpr hn::ScalableTag<T> tag;
  constexpr int64_t width = 2 * lanes<T>;
  const int64_t pitch = product.a_pitch;
  const T* a = static_cast<const T*>(product.a) + first_row * pitch;
  const T* b = static_cast<const T*>(product.panel);
  T* const c = static_cast<T*>(product.c);
  const int64_t c_pitch = product.c_pitch;
  const Finish finish = product.finish;

  hn::Vec<decltype(tag)> sums[rows][2];
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row) {
    sums[row][0] = sums[row][1] = hn::Zero(tag);
    __builtin_prefetch(c + (first_row + row) * c_pitch);
    if (finish.addend != nullptr)
      __builtin_prefetch(static_cast<const T*>(finish.addend) + (first_row + row) * c_pitch);
  }

  int64_t depth = product.depth;
  for (; depth >= 4; depth -= 4, a += 4, b += 4 * width, prefetch += width * sizeof(T)) {
    for (size_t byte = 0; byte < width * sizeof(T); byte += cache_line) __builtin_prefetch(prefetch + byte, 0, 2);
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) add_outer_product(sums, a + k, pitch, b + k * width);
  }
  for (; depth > 0; --depth, ++a, b += width) add_outer_product(sums, a, pitch, b);

#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row) {
    finish_and_store(tag, sums[row][0], finish, 0, c, (first_row + row) * c_pitch);
    finish_and_store(tag, sums[row][1], finish, lanes<T>, c, (first_row + row) * c_pitch + lanes<T>);
  }
}

template <class T>
void multiply_floats(const PanelProduct& product) {
  constexpr std::array by_rows{multiply_rows<T, 1>, multiply_rows<T, 2>, multiply_rows<T, 3>,
                               multiply_rows<T, 4>, multiply_rows<T, 5>, multiply_rows<T, register_rows>};
  // The rows are dealt out evenly, since a tile of one or two waits on its own sums.
  const int64_t tiles = ceil_div(product.rows, register_rows);
  const int64_t least = product.rows / tiles;
  const int64_t quarter = product.depth / 4 * 2 * lanes<T> * sizeof(T);
  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    const int64_t rows = least + (tile < product.rows - least * tiles);
    // Each of the first four tiles fetches a quarter of the next panel.
    const auto* next = static_cast<const char*>(tile < 4 ? product.next_panel : product.panel);
    by_rows[rows - 1](product, row, next + tile % 4 * quarter);
    row += rows;
  }
}

constexpr int64_t integer_width = 16;

template <class T>
void multiply_integers(const PanelProduct& product) {
  for (int64_t row = 0; row < product.rows; ++row) {
    const T* a = static_cast<const T*>(product.a) + row * product.a_pitch;
    const T* b = static_cast<const T*>(product.panel);
    std::array<T, integer_width> sums{};
    if (product.finish.addend != nullptr) {
      std::memcpy(&sums, static_cast<const T*>(product.finish.addend) + row * product.c_pitch, sizeof sums);
    }
    for (int64_t k = 0; k < product.depth; ++k, b += integer_width) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < integer_width; ++i) sums[i] += a[k] * b[i];
    }
    std::memcpy(static_cast<T*>(product.c) + row * product.c_pitch, &sums, sizeof sums);
  }
}

constexpr hn::ScalableTag<float> floats;
using Floats = hn::Vec<hn::ScalableTag<float>>;

void winograd_input(const std::array<const float*, 16>& pixels, int64_t channels, float* to, int64_t pitch) {
  for (int64_t channel = 0; channel < channels; channel += lanes<float>) {
    Floats mixed[4][4];
#pragma GCC unroll 4
    for (int x = 0; x < 4; ++x) {
      const auto upper = hn::LoadU(floats, pixels[4 + x] + channel);
      const auto lower = hn::LoadU(floats, pixels[8 + x] + channel);
      mixed[0][x] = hn::LoadU(floats, pixels[x] + channel) - lower;
      mixed[1][x] = upper + lower;
      mixed[2][x] = lower - upper;
      mixed[3][x] = upper - hn::LoadU(floats, pixels[12 + x] + channel);
    }
#pragma GCC unroll 4
    for (int y = 0; y < 4; ++y) {
      float* row = to + 4 * y * pitch + channel;
      hn::StoreU(mixed[y][0] - mixed[y][2], floats, row);
      hn::StoreU(mixed[y][1] + mixed[y][2], floats, row + pitch);
      hn::StoreU(mixed[y][2] - mixed[y][1], floats, row + 2 * pitch);
      hn::StoreU(mixed[y][1] - mixed[y][3], floats, row + 3 * pitch);
    }
  }
}

void winograd_output(const WinogradResults& results) {
  const int64_t pitch = results.product_pitch;
  const Finish finish = results.finish;
  for (int64_t channel = 0; channel < 2 * lanes<float>; channel += lanes<float>) {
    Floats mixed[2][4];
#pragma GCC unroll 4
    for (int x = 0; x < 4; ++x) {
      const float* column = results.products + x * pitch + channel;
      const auto upper = hn::LoadU(floats, column + 4 * pitch);
      const auto lower = hn::LoadU(floats, column + 8 * pitch);
      mixed[0][x] = hn::LoadU(floats, column) + upper + lower;
      mixed[1][x] = upper - lower - hn::LoadU(floats, column + 12 * pitch);
    }
#pragma GCC unroll 4
    for (int pixel = 0; pixel < 4; ++pixel) {
      if (results.offsets[pixel] < 0) continue;
      const Floats* row = mixed[pixel / 2];
      const auto sum = pixel % 2 == 0 ? row[0] + row[1] + row[2] : row[1] - row[2] - row[3];
      finish_and_store(floats, sum, finish, channel, results.image, results.offsets[pixel] + channel);
    }
  }
}

/// One vector of channels of neighbouring pixels, which share each weight that is loaded.
template <int pixels, class Tag>
HWY_INLINE void depthwise_block(Tag tag, const DepthwiseRun& run, int64_t first, int64_t channel) {
  hn::Vec<Tag> sums[pixels];
#pragma GCC unroll 8
  for (int i = 0; i < pixels; ++i) sums[i] = hn::Zero(tag);
  for (const DepthwiseTap& tap : run.taps) {
    const auto weight = hn::LoadU(tag, run.weights + tap.weight_offset + channel);
    const float* image = run.image + (first * run.image_pitch + tap.image_offset + channel);
#pragma GCC unroll 8
    for (int i = 0; i < pixels; ++i) sums[i] = hn::MulAdd(hn::LoadU(tag, image + i * run.image_pitch), weight, sums[i]);
  }
#pragma GCC unroll 8
  for (int i = 0; i < pixels; ++i) {
    finish_and_store(tag, sums[i], run.finish, channel, run.results, (first + i) * run.channels + channel);
  }
}

template <int pixels>
void depthwise_pixels(const DepthwiseRun run, int64_t first) {  // a copy, which the stores cannot alias
  int64_t channel = 0;
  for (; channel + lanes<float> <= run.channels; channel += lanes<float>) {
    depthwise_block<pixels>(floats, run, first, channel);
  }
  for (; channel < run.channels; ++channel) depthwise_block<pixels>(hn::CappedTag<float, 1>(), run, first, channel);
}

void depthwise(const DepthwiseRun& run) {
  int64_t pixel = 0;
  for (; pixel + 6 <= run.pixels; pixel += 6) depthwise_pixels<6>(run, pixel);
  for (; pixel + 2 <= run.pixels; pixel += 2) depthwise_pixels<2>(run, pixel);
  if (pixel < run.pixels) depthwise_pixels<1>(run, pixel);
}

}  // namespace

const MicroKernels* kernel_table() {
  static constexpr MicroKernels table{.f32 = {2 * lanes<float>, multiply_floats<float>},
                                      .f64 = {2 * lanes<double>, multiply_floats<double>},
                                      .i32 = {integer_width, multiply_integers<std::int32_t>},
                                      .i64 = {integer_width, multiply_integers<std::int64_t>},
                                      .winograd_input = winograd_input,
                                      .winograd_output = winograd_output,
                                      .depthwise = depthwise};
  return &table;
}

}  // namespace rabbet::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rabbet::detail::cpu {

HWY_EXPORT(kernel_table);

const MicroKernels& micro_kernels() { return *HWY_DYNAMIC_DISPATCH(kernel_table)(); }

}  // namespace rabbet::detail::cpu
#endif
