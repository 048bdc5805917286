// Winograd's F(2x2, 3x3). Each 4x4 tile of the image and each filter is transformed into 16 values a channel, those
// meet in 16 matrix products, and the sums are transformed into 2x2 results. Larger tiles would save more, but lose
// digits, and carry a NaN to results whose windows do not hold it.
#include <cmath>

#include "backends/cpu/fused/epilogue.h"
#include "backends/cpu/gemm/kernels.h"
#include "core/parallel.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t points = 16;
constexpr int64_t plain_taps = 9;
/// Keeps rows whose length is a power of two off one another's cache sets.
constexpr int64_t stagger = 16;

std::array<double, 4> transform_taps(double a, double b, double c) { return {a, (a + b + c) / 2, (a - b + c) / 2, c}; }

/// Into [panel, point, input channel, width], and then as they are into [panel, tap, input channel, width].
void transform_filters(const Shape& shape, const Strides& strides, int64_t width, const float* from, float* to) {
  const int64_t channels = shape[1];
  parallel_ranges(shape[0] / width * channels, 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * width; i < end * width; ++i) {
      const int64_t panel = i / width / channels;
      const int64_t channel = i / width % channels;
      const float* filter = from + (panel * width + i % width) * strides[0] + channel * strides[1];
      std::array<std::array<double, 4>, 3> rows;
      for (int64_t y = 0; y < 3; ++y) {
        const float* taps = filter + y * strides[2];
        rows[y] = transform_taps(taps[0], taps[strides[3]], taps[2 * strides[3]]);
      }
      float* plain = to + points * shape[0] * channels + (panel * plain_taps * channels + channel) * width + i % width;
      for (int64_t tap = 0; tap < plain_taps; ++tap)
        plain[tap * channels * width] = filter[tap / 3 * strides[2] + tap % 3 * strides[3]];
      float* first = to + (panel * points * channels + channel) * width + i % width;
      for (int64_t x = 0; x < 4; ++x) {
        const std::array<double, 4> column = transform_taps(rows[0][x], rows[1][x], rows[2][x]);
        for (int64_t y = 0; y < 4; ++y) first[(4 * y + x) * channels * width] = static_cast<float>(column[y]);
      }
    }
  });
}

class WinogradKernel final : public Kernel {
 public:
  WinogradKernel(const Group& group, RegisterEpilogue epilogue)
      : image_input_(operand_input(group, 0)),
        weight_input_(operand_input(group, 1)),
        epilogue_(std::move(epilogue)),
        image_(group.input(image_input_).shape),
        image_strides_(group.input(image_input_).strides),
        result_(group.output(0).shape),
        before_(group.anchor()->as<Conv>().window.before),
        tiles_across_(ceil_div(result_[3], 2)),
        tiles_down_(ceil_div(result_[2], 2)),
        tiles_(result_[0] * tiles_down_ * tiles_across_),
        panels_(result_[1] / width_),
        zeros_(image_[1]),
        workers_(static_cast<double>(tiles_ * points) * static_cast<double>(image_[1] * result_[1])) {
    const Node& weights = group.input(weight_input_);
    packings.push_back(
        {weight_input_, cat("winograd/", width_), (points + plain_taps) * image_[1] * result_[1] * sizeof(float),
         [shape = weights.shape, strides = weights.strides, width = width_](auto from, void* to, StreamImpl&) {
           transform_filters(shape, strides, width, static_cast<const float*>(from[0]), static_cast<float*>(to));
         }});
    overwritable = epilogue_.overwritable();

    // A block should stay in the cache, and yet be tall enough to be worth a pass over the filters.
    grid_.row_blocks = ceil_div(tiles_, image_[1] <= 64 ? 36 : 54);
    grid_.balance(workers_, 1, tiles_, panels_, width_);
    const int64_t rows = ceil_div(tiles_, grid_.row_blocks);
    input_pitch_ = rows * (image_[1] + stagger) + stagger;
    product_pitch_ = rows * width_ + stagger;
    workspace_bytes = workers_.reserve(points * (input_pitch_ + product_pitch_) * sizeof(float));
  }

  void launch(const Launch& launch) const override {
    workers_.run(launch, grid_.size(), [this, &launch](int64_t task, void* scratch) {
      const Range tiles = part_of(tiles_, grid_.row_blocks, task / grid_.column_blocks);
      const Range panels = part_of(panels_, grid_.column_blocks, task % grid_.column_blocks);
      auto* inputs = static_cast<float*>(scratch);
      float* products = inputs + points * input_pitch_;
      transform_image(static_cast<const float*>(launch.inputs[image_input_]), tiles, inputs);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        multiply(inputs, static_cast<const float*>(launch.inputs[weight_input_]), panel, tiles.size(), products);
        for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
          float* own = products + (tile - tiles.begin) * width_;
          if (!is_finite(own)) sum_plainly(launch, tile, panel, own);
        }
        transform_products(launch, products, tiles, panel * width_);
      }
    });
  }

 private:
  /// The first result of a tile.
  struct Corner {
    int64_t item;
    int64_t y;
    int64_t x;
  };

  Corner corner_of(int64_t tile) const {
    const int64_t line = tile / tiles_across_;
    return {line / tiles_down_, line % tiles_down_ * 2, tile % tiles_across_ * 2};
  }

  std::array<const float*, points> pixels_of(const float* image, int64_t tile) const {
    const Corner corner = corner_of(tile);
    std::array<const float*, points> pixels;
    for (int64_t i = 0; i < points; ++i) {
      const int64_t y = corner.y + i / 4 - before_[0];
      const int64_t x = corner.x + i % 4 - before_[1];
      const bool is_inside = y >= 0 && y < image_[2] && x >= 0 && x < image_[3];
      pixels[i] = is_inside ? image + corner.item * image_strides_[0] + y * image_strides_[2] + x * image_strides_[3]
                            : zeros_.data();
    }
    return pixels;
  }

  void transform_image(const float* image, Range tiles, float* to) const {
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile, to += image_[1] + stagger)
      kernels_.winograd_input(pixels_of(image, tile), image_[1], to, input_pitch_);
  }

  /// Each pixel of a tile reaches one of its corner points, and from there every channel of the products.
  bool is_finite(const float* products) const {
    return std::isfinite(products[0] + products[3 * product_pitch_] + products[12 * product_pitch_] +
                         products[15 * product_pitch_]);
  }

  /// The transforms would subtract an infinity from itself. Each result takes one corner point that no other does, so
  /// its plain sum can go there.
  void sum_plainly(const Launch& launch, int64_t tile, int64_t panel, float* products) const {
    const auto pixels = pixels_of(static_cast<const float*>(launch.inputs[image_input_]), tile);
    const auto* filters = static_cast<const float*>(launch.inputs[weight_input_]) +
                          (points * result_[1] + panel * plain_taps * width_) * image_[1];
    for (int64_t point = 0; point < points; ++point) std::fill_n(products + point * product_pitch_, width_, 0.0F);
    for (int64_t result = 0; result < 4; ++result) {
      const int64_t y = result / 2;
      const int64_t x = result % 2;
      float* sums = products + (12 * y + 3 * x) * product_pitch_;
      const float* weights = filters;
      for (int64_t tap = 0; tap < plain_taps; ++tap) {
        const float* pixel = pixels[4 * (y + tap / 3) + x + tap % 3];
        for (int64_t channel = 0; channel < image_[1]; ++channel, weights += width_) {
          const float value = x == y ? pixel[channel] : -pixel[channel];
          for (int64_t i = 0; i < width_; ++i) sums[i] += value * weights[i];
        }
      }
    }
  }

  void multiply(const float* inputs, const float* filters, int64_t panel, int64_t rows, float* products) const {
    const int64_t panel_size = image_[1] * width_;
    for (int64_t point = 0; point < points; ++point) {
      const float* weights = filters + (panel * points + point) * panel_size;
      kernels_.f32.multiply({.a = inputs + point * input_pitch_,
                             .a_pitch = image_[1] + stagger,
                             .panel = weights,
                             .c = products + point * product_pitch_,
                             .c_pitch = width_,
                             .rows = rows,
                             .depth = image_[1],
                             .next_panel = weights + panel_size});
    }
  }

  void transform_products(const Launch& launch, const float* products, Range tiles, int64_t channel) const {
    WinogradResults results{.products = products,
                            .product_pitch = product_pitch_,
                            .image = static_cast<float*>(launch.outputs[0]) + channel,
                            .finish = epilogue_.at(launch, channel, channel)};
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile, results.products += width_) {
      const Corner corner = corner_of(tile);
      for (int64_t i = 0; i < 4; ++i) {
        const int64_t y = corner.y + i / 2;
        const int64_t x = corner.x + i % 2;
        const bool is_inside = y < result_[2] && x < result_[3];
        results.offsets[i] = is_inside ? ((corner.item * result_[2] + y) * result_[3] + x) * result_[1] : -1;
      }
      kernels_.winograd_output(results);
    }
  }

  const MicroKernels& kernels_ = micro_kernels();
  int64_t width_ = kernels_.f32.width;
  size_t image_input_;
  size_t weight_input_;
  RegisterEpilogue epilogue_;
  Shape image_;
  Strides image_strides_;
  Shape result_;
  Shape before_;
  int64_t tiles_across_;
  int64_t tiles_down_;
  int64_t tiles_;
  int64_t panels_;
  std::vector<float> zeros_;  ///< A pixel of padding.
  Workers workers_;
  Grid grid_;
  // From one point's matrix to the next.
  int64_t input_pitch_ = 0;
  int64_t product_pitch_ = 0;
};

}  // namespace

bool suits_winograd(const Group& group) {
  const Node& node = *group.anchor();
  if (!node.is<Conv>() || node.dtype != DType::f32 || node.shape.size() != 4) return false;
  const auto& conv = node.as<Conv>();
  const Node& image = group.graph.operand(node, 0);
  const Shape& filters = group.graph.operand(node, 1).shape;
  const Node& output = group.output(0);
  const Shape ones{1, 1};
  return !conv.transposed && conv.groups == 1 && conv.window.stride == ones && conv.window.dilation == ones &&
         filters[2] == 3 && filters[3] == 3 && filters[1] % 16 == 0 && filters[0] % micro_kernels().f32.width == 0 &&
         group.has_packable_weights() && image.strides[1] == 1 && output.shape == node.shape &&
         is_channels_last(output.shape, output.strides);
}

std::unique_ptr<Kernel> make_winograd(const Group& group) {
  std::optional<RegisterEpilogue> epilogue = RegisterEpilogue::of(group);
  if (!epilogue) return with_separate_epilogue(group, make_winograd);
  return std::make_unique<WinogradKernel>(group, std::move(*epilogue));
}

}  // namespace rabbet::detail::cpu
