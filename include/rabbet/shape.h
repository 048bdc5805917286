#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rabbet/dtype.h"

namespace rabbet {

/// Sizes, outermost first. An empty shape is a single value.
using Shape = std::vector<std::int64_t>;
/// Distances between neighbours along each axis, in elements. They may be zero or negative.
using Strides = std::vector<std::int64_t>;
/// Axis numbers. Negative ones count from the end.
using Axes = std::vector<std::int64_t>;

/// A tensor without its data.
struct TensorSpec {
  Shape shape;
  DType dtype = DType::f32;
  bool operator==(const TensorSpec&) const = default;
};

/// "[8,4,64,64]".
std::string to_string(const Shape& shape);
/// "f32[8,4,64,64]".
std::string to_string(const TensorSpec& spec);

}  // namespace rabbet
