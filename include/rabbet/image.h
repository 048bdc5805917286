// From a photo to the input of an image model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "rabbet/io.h"
#include "rabbet/nn.h"
#include "rabbet/tensor.h"

namespace rabbet {

/// A JPEG or PNG of any kind as upright RGB: u8 [height, width, 3] on the CPU. Alpha is dropped.
Tensor load_image(const std::string& path, const ReadLimits& limits = {});
/// The same for a file's contents.
Tensor decode_image(std::span<const std::byte> bytes, const ReadLimits& limits = {});

enum class Colors : std::uint8_t { rgb, bgr, gray };

/// The defaults are ImageNet's: the short side goes to 256, and the middle 224x224 is kept.
struct PreprocessOptions {
  std::int64_t height = 224;
  std::int64_t width = 224;
  double crop = 0.875;   ///< The share of the resized image's short side that is kept.
  bool stretch = false;  ///< Resizes each side on its own, giving up the aspect ratio.
  Interpolation mode = Interpolation::linear;
  Colors colors = Colors::rgb;
  bool channels_last = false;
  /// A pixel is scaled to lie between 0 and `white`, and then becomes (pixel - mean) / deviation.
  double white = 1;
  std::vector<double> mean;       ///< One number, or one for each channel of the result. ImageNet's if empty.
  std::vector<double> deviation;  ///< Likewise.
};

/// Resizes with antialiasing, crops the centre and normalises, on the calling thread.
/// u8 RGB [rows, columns, 3] gives f32 [channels, height, width], or [height, width, channels], on the CPU.
Tensor preprocess_image(const Tensor& image, const PreprocessOptions& options = {});

}  // namespace rabbet
