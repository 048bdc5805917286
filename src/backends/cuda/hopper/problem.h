// A group, as the matrices and images that the copy engine can read.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/codegen/epilogue.h"

namespace rabbet::detail::cuda::hopper {

/// One product: device/loader.cuh's Term. The maps still lack their boxes' height.
struct Term {
  NodeId left;
  NodeId right;
  TensorMapSpec left_map;
  TensorMapSpec right_map;
  int64_t channels = 0;
  Shape filter{1, 1};  ///< These four are [y, x].
  Shape stride{1, 1};
  Shape dilation{1, 1};
  Shape padding{0, 0};
  bool right_across = false;  ///< The right matrix is row-major, so its boxes run across the depth.

  int64_t tap_steps() const { return ceil_div(channels, box_columns); }
  int64_t steps() const { return element_count(filter) * tap_steps(); }
};

/// epilogue(the sum of the terms), as `planes` matrices of `rows` rows.
struct Layer {
  Epilogue epilogue;
  std::vector<Term> terms;
  int64_t planes = 1;
  int64_t rows = 1;
  Shape image{1, 1};  ///< Of a convolution's result.
  bool stored = true;

  int64_t columns() const { return epilogue.columns(); }
  int64_t steps() const;
};

struct Problem {
  DType dtype;
  Layer layer;
  /// In a merged group, a product of the layer's result with constant weights.
  std::optional<Layer> sequel;
  bool has_constant_weights = false;
  int64_t epilogue_instructions = 0;  ///< For each element of the layer, roughly.
};

/// Throws an Error that says why if the kernels cannot run the group.
Problem problem_of(const Group& group);

}  // namespace rabbet::detail::cuda::hopper
