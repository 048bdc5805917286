// Descriptors for TMA, which copies boxes between a tensor and shared memory.
#pragma once

#include <optional>

#include "core/shapes.h"

namespace rabbet::detail::cuda {

/// All of a map but the address. Elements outside the tensor read as zero. Lists start at the innermost axis, whose
/// stride is 1.
struct TensorMapSpec {
  /// For an image [channels, width, height, maybe depth, batch] whose boxes are rows of its im2col matrix.
  struct Im2col {
    Shape first;  ///< Where the filter's first position lies.
    Shape last;   ///< And its last, counted from the image's last pixel.
    Shape stride;
  };

  enum Element : std::uint8_t { bits8, bits16, f32, tf32 };  ///< The last is f32 that is rounded as it is loaded.

  Shape sizes;
  Strides strides;  ///< In elements, for the axes after the first.
  int64_t box_rows = 1;
  std::optional<Im2col> im2col;
  int64_t box_lines = 1;  ///< Along the third axis.
  Element element = bits16;

  int element_bytes() const { return element >= f32 ? 4 : element == bits16 ? 2 : 1; }
};

/// For a type of up to 4 bytes, which is then copied as it is.
inline TensorMapSpec::Element element_of(DType dtype) {
  return size_of(dtype) == 4 ? TensorMapSpec::f32 : size_of(dtype) == 2 ? TensorMapSpec::bits16 : TensorMapSpec::bits8;
}

void encode_tensor_map(const TensorMapSpec& spec, const void* address, void* map);

}  // namespace rabbet::detail::cuda
