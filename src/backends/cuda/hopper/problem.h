// A group, as GEMMs whose operands TMA can read.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/hopper/device/params.h"

namespace rabbet::detail::cuda::hopper {

/// What a GemmOperands is made from. The maps still lack their boxes' height.
struct GemmInputs {
  NodeId a;
  NodeId b;
  TensorMapSpec a_map;
  TensorMapSpec b_map;
  int64_t channels = 0;   ///< That a tile reads for each tap.
  Shape filter{1, 1, 1};  ///< These four are [z, y, x].
  Shape stride{1, 1, 1};
  Shape dilation{1, 1, 1};
  Shape padding{0, 0, 0};
  Groups groups = Groups::none;
  int64_t group_filters = 0;
  bool b_mn_major = false;

  bool has_depth() const { return a_map.sizes.size() == 5; }
  FilterAxis axis(size_t i) const;
  int64_t tap_k_tiles() const { return ceil_div(channels, box_columns); }
  int64_t k_tiles() const { return element_count(filter) * tap_k_tiles(); }
};

/// epilogue(the sum of A * B over the inputs).
struct GemmProblem {
  Epilogue epilogue;
  std::vector<GemmInputs> inputs;
  std::optional<Epilogue> prologue;  ///< In a merged group. A is then its source.
  int64_t batch = 1;
  int64_t m = 1;
  Shape image{1, 1, 1};  ///< Of a convolution's result.
  bool stored = true;

  int64_t n() const { return epilogue.columns(); }
  int64_t k_tiles() const;
};

struct Problem {
  DType dtype;
  GemmProblem gemm;
  /// In a merged group, a back-to-back GEMM of the first one's result with constant weights.
  std::optional<GemmProblem> gemm1;
  bool has_constant_weights = false;
  int64_t epilogue_instructions = 0;  ///< For each element of the first result, roughly.
};

/// The spatial sizes of a convolution with fewer than three of them, after those that it lacks.
Shape as_3d(std::span<const int64_t> values, int64_t missing);

// These throw an Error that says why if the kernels cannot do it.
Problem problem_of(const Group& group);
/// A convolution as an implicit GEMM, apart from its weights' map.
GemmInputs implicit_gemm_of(const Graph& graph, const Node& node);

}  // namespace rabbet::detail::cuda::hopper
