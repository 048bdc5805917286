// The filters and the rounding of sizes are those of Pillow and torchvision, with which image models are trained.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "api/cubic.h"
#include "formats/failure.h"
#include "rabbet/image.h"
#include "rabbet/views.h"

namespace rabbet::detail::formats {
namespace {

using Rgb = std::array<float, 3>;

/// One pixel of the result along one axis: a weighted sum of neighbouring source pixels.
struct Taps {
  std::int64_t first = 0;
  std::vector<float> weights;

  std::int64_t end() const { return first + std::ssize(weights); }
};

double triangle(double distance) { return std::max(0.0, 1 - distance); }

double catmull_rom(double distance) {
  constexpr double a = -0.5;
  if (distance < 1) return cubic_near(distance, a);
  return distance < 2 ? cubic_far(distance, a) : 0;
}

Taps taps_around(double centre, double scale, std::int64_t source_size, Interpolation mode) {
  if (mode == Interpolation::nearest) return {std::min(static_cast<std::int64_t>(centre), source_size - 1), {1}};
  // Stretching the filter by the reduction is what antialiases.
  const double spread = std::max(scale, 1.0);
  const bool cubic = mode == Interpolation::cubic;
  const double reach = spread * (cubic ? 2 : 1);
  Taps taps{std::max<std::int64_t>(std::llround(centre - reach), 0), {}};
  const std::int64_t end = std::min<std::int64_t>(std::llround(centre + reach), source_size);
  float total = 0;
  for (std::int64_t i = taps.first; i < end; ++i) {
    const double distance = std::abs(static_cast<double>(i) + 0.5 - centre) / spread;
    total += taps.weights.emplace_back(cubic ? catmull_rom(distance) : triangle(distance));
  }
  for (float& weight : taps.weights) weight /= total;
  return taps;
}

/// For the middle `kept` pixels of an axis resized to `resized`. The rest are never computed.
std::vector<Taps> axis_taps(std::int64_t source_size, double resized, std::int64_t kept, Interpolation mode) {
  const double scale = static_cast<double>(source_size) / resized;
  const double margin = std::nearbyint((resized - static_cast<double>(kept)) / 2);
  std::vector<Taps> taps;
  for (std::int64_t i = 0; i < kept; ++i)
    taps.push_back(taps_around((margin + static_cast<double>(i) + 0.5) * scale, scale, source_size, mode));
  return taps;
}

struct Extent {
  double height;
  double width;
};

/// The image's size after resizing and before cropping.
Extent resized_extent(const Tensor& image, const PreprocessOptions& options) {
  // The nudge keeps a quotient such as 224 / (224 / 232.0) from rounding down to 231.
  const auto uncropped = [&](std::int64_t size) { return std::floor(static_cast<double>(size) / options.crop + 1e-9); };
  const Extent least{uncropped(options.height), uncropped(options.width)};
  if (options.stretch) return least;
  const auto height = static_cast<double>(image.dim(0));
  const auto width = static_cast<double>(image.dim(1));
  return {std::max(least.height, std::floor(least.width * height / width)),
          std::max(least.width, std::floor(least.height * width / height))};
}

/// Calls `emit(y, x, colour)` for each pixel of the result.
template <class Emit>
void resample(const Tensor& image, const PreprocessOptions& options, Emit emit) {
  const Extent resized = resized_extent(image, options);
  const std::vector<Taps> rows = axis_taps(image.dim(0), resized.height, options.height, options.mode);
  const std::vector<Taps> columns = axis_taps(image.dim(1), resized.width, options.width, options.mode);

  // Rows are blended first: that pass sees every source pixel, and is the one that vectorises.
  const std::int64_t left = columns.front().first;
  const std::int64_t count = (columns.back().end() - left) * 3;
  const auto* pixels = static_cast<const std::uint8_t*>(image.data()) + left * 3;
  std::vector<float> blended(count);
  for (std::int64_t y = 0; y < options.height; ++y) {
    std::ranges::fill(blended, 0);
    const std::uint8_t* row = pixels + rows[y].first * image.dim(1) * 3;
    for (const float weight : rows[y].weights) {
      float* sums = blended.data();
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) sums[i] += weight * static_cast<float>(row[i]);
      row += image.dim(1) * 3;
    }
    for (std::int64_t x = 0; x < options.width; ++x) {
      Rgb colour{};
      const float* source = blended.data() + (columns[x].first - left) * 3;
      for (const float weight : columns[x].weights) {
        for (float& channel : colour) channel += weight * *source++;
      }
      for (float& channel : colour) channel = std::clamp(channel, 0.0F, 255.0F);
      emit(y, x, colour);
    }
  }
}

/// From RGB to the result's channels, of which gray has only the first.
Rgb arrange(const Rgb& rgb, Colors colors) {
  if (colors == Colors::gray) return {0.299F * rgb[0] + 0.587F * rgb[1] + 0.114F * rgb[2]};
  return colors == Colors::bgr ? Rgb{rgb[2], rgb[1], rgb[0]} : rgb;
}

Rgb per_channel(const std::vector<double>& given, std::string_view name, Rgb imagenet,
                const PreprocessOptions& options) {
  const bool gray = options.colors == Colors::gray;
  Rgb values = gray ? Rgb{(imagenet[0] + imagenet[1] + imagenet[2]) / 3} : arrange(imagenet, options.colors);
  if (given.size() > 1 && (gray || given.size() != 3))
    fail("the {} has {} numbers, but needs {}", name, given.size(), gray ? "1 for a gray image" : "1 or 3");
  for (std::size_t c = 0; c < values.size(); ++c) {
    values[c] = static_cast<float>(given.empty() ? values[c] * options.white : given[c % given.size()]);
    if (!std::isfinite(values[c])) fail("the {} must be finite", name);
  }
  return values;
}

Tensor preprocess(const Tensor& image, const PreprocessOptions& options) {
  if (image.dtype() != DType::u8 || image.rank() != 3 || image.dim(2) != 3 || image.size() == 0)
    fail("expected the pixels of an image as u8[rows,columns,3], but got {}", to_string(image.spec()));
  if (options.height < 1 || options.width < 1) fail("the size {}x{} is not positive", options.height, options.width);
  if (!(options.crop >= 0.01 && options.crop <= 1)) fail("the crop must lie between 0.01 and 1");
  if (!(options.white > 0 && std::isfinite(options.white))) fail("white must be a positive number");
  const std::int64_t channels = options.colors == Colors::gray ? 1 : 3;
  const Rgb mean = per_channel(options.mean, "mean", {0.485F, 0.456F, 0.406F}, options);
  const Rgb deviation = per_channel(options.deviation, "deviation", {0.229F, 0.224F, 0.225F}, options);
  if (std::count(deviation.begin(), deviation.begin() + channels, 0.0F) > 0) fail("the deviation must not be zero");

  const bool last = options.channels_last;
  Tensor result =
      empty(last ? Shape{options.height, options.width, channels} : Shape{channels, options.height, options.width});
  auto* values = static_cast<float*>(result.mutable_data());
  const std::int64_t channel_step = last ? 1 : options.height * options.width;
  const auto scale = static_cast<float>(options.white / 255);
  resample(contiguous(image.to(Device::cpu())), options, [&](std::int64_t y, std::int64_t x, const Rgb& rgb) {
    const Rgb colour = arrange(rgb, options.colors);
    float* pixel = values + (y * options.width + x) * (last ? channels : 1);
    for (std::int64_t c = 0; c < channels; ++c) pixel[c * channel_step] = (colour[c] * scale - mean[c]) / deviation[c];
  });
  return result;
}

}  // namespace
}  // namespace rabbet::detail::formats

namespace rabbet {

Tensor preprocess_image(const Tensor& image, const PreprocessOptions& options) {
  return detail::formats::within("preprocess_image", [&] { return detail::formats::preprocess(image, options); });
}

}  // namespace rabbet
