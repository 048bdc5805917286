// The register-blocked loops of the cpu_gemm provider, compiled once for each instruction set.
#pragma once

#include <array>

#include "core/dtypes.h"
#include "core/shapes.h"

namespace rabbet::detail::cpu {

/// The rows of a product that are held in registers at once.
constexpr int64_t register_rows = 6;

/// Of a ReLU or a clip.
struct Bounds {
  double low;
  double high;
};

/// What is done to sums on their way to memory.
struct Finish {
  const void* bias = nullptr;    ///< One value for each column.
  const void* addend = nullptr;  ///< Laid out like the result, and may be it.
  const Bounds* bounds = nullptr;
};

/// c[rows, width] = finish(a[rows, depth] * panel[depth, width]). Pitches are in elements, and the panel is dense.
struct PanelProduct {
  const void* a;
  int64_t a_pitch;
  const void* panel;
  void* c;
  int64_t c_pitch;
  int64_t rows;
  int64_t depth;
  Finish finish;
  /// The panel to fetch into the cache meanwhile: in a network, weights come from main memory.
  const void* next_panel;
};

struct PanelKernel {
  int64_t width;  ///< Of a panel.
  void (*multiply)(const PanelProduct& product);
};

/// The 2x2 results of one Winograd tile, for one panel of channels.
struct WinogradResults {
  const float* products;  ///< 16 rows of one panel's width.
  int64_t product_pitch;
  float* image;
  std::array<int64_t, 4> offsets;  ///< Into the image, or negative for a pixel beyond its edge.
  Finish finish;
};

/// One tap of a depthwise convolution, from a pixel's place in the image.
struct DepthwiseTap {
  int64_t image_offset;
  int64_t weight_offset;
};

/// A run of pixels, with dense channels, that have the same taps inside the image.
struct DepthwiseRun {
  const float* image;
  int64_t image_pitch;
  const float* weights;
  std::span<const DepthwiseTap> taps;
  float* results;
  int64_t pixels;
  int64_t channels;
  Finish finish;
};

/// Rows of keys or of values, each of a multiple of 8 floats.
struct KeyRows {
  const float* first;
  int64_t pitch;
  int64_t count;
  int64_t size;
};

struct MicroKernels {
  PanelKernel f32;
  PanelKernel f64;
  PanelKernel i32;
  PanelKernel i64;
  /// Transforms the 4x4 pixels of a tile into 16 rows. The channels are a multiple of 16.
  void (*winograd_input)(const std::array<const float*, 16>& pixels, int64_t channels, float* to, int64_t pitch);
  void (*winograd_output)(const WinogradResults& results);
  void (*depthwise)(const DepthwiseRun& run);
  /// The product of a query with each row.
  void (*score_keys)(const float* query, const KeyRows& keys, float* scores);
  /// Adds the weighted rows to `sums`.
  void (*add_values)(const float* weights, const KeyRows& values, float* sums);
};

/// For the best instruction set that this processor has.
const MicroKernels& micro_kernels();

}  // namespace rabbet::detail::cpu
