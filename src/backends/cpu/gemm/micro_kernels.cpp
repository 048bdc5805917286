#include "backends/cpu/gemm/micro_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gemm/micro_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <cstring>

#include "backends/cpu/gemm/register_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace rabbet::detail::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct FloatTile {
  static constexpr int64_t step_bytes = 2 * lanes<T> * sizeof(T);

  template <int rows>
  HWY_INLINE static void multiply(const PanelProduct& product, int64_t first_row, Prefetch& prefetch) {
    constexpr hn::ScalableTag<T> tag;
    const int64_t pitch = product.a_pitch;
    const T* a = static_cast<const T*>(product.a) + first_row * pitch;
    const T* b = static_cast<const T*>(product.panel);
    Sums<T, rows> sums;
    start_sums<T, rows>(sums, product, first_row);

// Unrolled by hand, this loop is rescheduled until its sums spill.
#pragma GCC unroll 2
    for (const T* const end = a + product.depth; a != end; ++a) {
      const auto left = hn::LoadU(tag, b);
      const auto right = hn::LoadU(tag, b + lanes<T>);
      __builtin_prefetch(prefetch.address, 0, 2);
#pragma GCC unroll 8
      for (int row = 0; row < rows; ++row) {
        const auto factor = hn::Set(tag, a[row * pitch]);
        sums[row][0] = hn::MulAdd(factor, left, sums[row][0]);
        sums[row][1] = hn::MulAdd(factor, right, sums[row][1]);
      }
      b += 2 * lanes<T>;
      prefetch.address += prefetch.step;
    }

    finish_sums<T, rows>(sums, product, first_row);
  }
};

constexpr int64_t integer_width = 16;

template <class T>
void multiply_integers(const PanelProduct& product) {
  for (int64_t row = 0; row < product.rows; ++row) {
    const T* a = static_cast<const T*>(product.a) + row * product.a_pitch;
    const T* b = static_cast<const T*>(product.panel);
    std::array<T, integer_width> sums{};
    if (product.finish.addend != nullptr)
      std::memcpy(&sums, static_cast<const T*>(product.finish.addend) + row * product.c_pitch, sizeof sums);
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
  const Finisher<hn::ScalableTag<float>> finisher(results.finish, results.image);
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
      finisher.store(sum, channel, results.offsets[pixel] + channel);
    }
  }
}

/// Some vectors of channels of neighbouring pixels, which share each weight that is loaded.
template <int pixels, int vectors, class Tag>
HWY_INLINE void depthwise_block(Tag tag, const DepthwiseRun& run, int64_t first, int64_t channel) {
  constexpr auto step = static_cast<int64_t>(hn::MaxLanes(Tag()));
  hn::Vec<Tag> sums[pixels * vectors];
#pragma GCC unroll 12
  for (auto& sum : sums) sum = hn::Zero(tag);
  for (const DepthwiseTap& tap : run.taps) {
    const float* weights = run.weights + tap.weight_offset + channel;
    const float* image = run.image + (first * run.image_pitch + tap.image_offset + channel);
#pragma GCC unroll 12
    for (int i = 0; i < pixels * vectors; ++i) {
      const auto value = hn::LoadU(tag, image + i % pixels * run.image_pitch + i / pixels * step);
      sums[i] = hn::MulAdd(value, hn::LoadU(tag, weights + i / pixels * step), sums[i]);
    }
  }
  const Finisher<Tag> finisher(run.finish, run.results);
#pragma GCC unroll 12
  for (int i = 0; i < pixels * vectors; ++i) {
    const int64_t column = channel + i / pixels * step;
    finisher.store(sums[i], column, (first + i % pixels) * run.channels + column);
  }
}

template <int pixels, int vectors>
void depthwise_pixels(const DepthwiseRun& shared, int64_t first) {
  const DepthwiseRun run = shared;  // the stores cannot alias a copy
  int64_t channel = 0;
  for (; channel + vectors * lanes<float> <= run.channels; channel += vectors * lanes<float>)
    depthwise_block<pixels, vectors>(floats, run, first, channel);
  for (; channel + lanes<float> <= run.channels; channel += lanes<float>)
    depthwise_block<pixels, 1>(floats, run, first, channel);
  for (; channel < run.channels; ++channel) depthwise_block<pixels, 1>(hn::CappedTag<float, 1>(), run, first, channel);
}

void depthwise(const DepthwiseRun& run) {
  int64_t pixel = 0;
  for (; pixel + 4 <= run.pixels; pixel += 4) depthwise_pixels<4, 2>(run, pixel);
  for (; pixel < run.pixels; ++pixel) depthwise_pixels<1, 4>(run, pixel);
}

constexpr hn::CappedTag<float, 8> eight;
constexpr auto eight_lanes = static_cast<int64_t>(hn::MaxLanes(eight));

void score_keys(const float* query, const KeyRows& keys, float* scores) {
  for (int64_t key = 0; key < keys.count; ++key) {
    const float* row = keys.first + key * keys.pitch;
    auto sum = hn::Zero(eight);
    for (int64_t i = 0; i < keys.size; i += eight_lanes)
      sum = hn::MulAdd(hn::LoadU(eight, query + i), hn::LoadU(eight, row + i), sum);
    scores[key] = hn::GetLane(hn::SumOfLanes(eight, sum));
  }
}

template <int vectors>
void add_value_columns(const float* weights, const KeyRows& values, int64_t column, float* sums) {
  hn::Vec<decltype(eight)> totals[vectors];
#pragma GCC unroll 8
  for (auto& total : totals) total = hn::Zero(eight);
  for (int64_t key = 0; key < values.count; ++key) {
    const float* row = values.first + key * values.pitch + column;
#pragma GCC unroll 8
    for (int i = 0; i < vectors; ++i)
      totals[i] = hn::MulAdd(hn::Set(eight, weights[key]), hn::LoadU(eight, row + i * eight_lanes), totals[i]);
  }
#pragma GCC unroll 8
  for (int i = 0; i < vectors; ++i) {
    float* to = sums + column + i * eight_lanes;
    hn::StoreU(totals[i] + hn::LoadU(eight, to), eight, to);
  }
}

void add_values(const float* weights, const KeyRows& values, float* sums) {
  int64_t column = 0;
  for (; column + 8 * eight_lanes <= values.size; column += 8 * eight_lanes)
    add_value_columns<8>(weights, values, column, sums);
  for (; column < values.size; column += eight_lanes) add_value_columns<1>(weights, values, column, sums);
}

}  // namespace

const MicroKernels* kernel_table() {
  static constexpr MicroKernels table{.f32 = {2 * lanes<float>, multiply_panel<FloatTile<float>>},
                                      .f64 = {2 * lanes<double>, multiply_panel<FloatTile<double>>},
                                      .i32 = {integer_width, multiply_integers<std::int32_t>},
                                      .i64 = {integer_width, multiply_integers<std::int64_t>},
                                      .winograd_input = winograd_input,
                                      .winograd_output = winograd_output,
                                      .depthwise = depthwise,
                                      .score_keys = score_keys,
                                      .add_values = add_values};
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
