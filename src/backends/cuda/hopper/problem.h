// A group, as GEMMs whose operands TMA can read.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/codegen/row_norm.h"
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

/// Self-attention that follows from a GEMM's result alone: see device/attention_epilogue.cuh.
struct FusedAttention {
  NodeId node;
  Shape thirds;  ///< Of the result, that Q, K and V are.
};

/// A GEMM's part in a norm: see device/deferred_norm.cuh.
struct NormPart {
  bool comes_first;
  int64_t parts = 0;  ///< The first GEMM's tiles across.
  RowNorm norm = {};  ///< The rest is for the second. Its last input is the source, and its second output the result.
  bool is_stored = false;
};

struct Problem {
  DType dtype;
  GemmProblem gemm;
  /// In a merged group, a back-to-back GEMM of the first one's result with constant weights.
  std::optional<GemmProblem> gemm1;
  bool has_constant_weights = false;
  int64_t epilogue_instructions = 0;             ///< For each element of the first result, roughly.
  std::optional<FusedAttention> attention = {};  ///< The GEMM's batch is then the sequences.
  std::optional<NormPart> norm = {};
  std::optional<GemmProblem> head = {};  ///< Ahead of a back-to-back GEMM.

  /// The one whose A is in memory.
  const GemmProblem& first() const { return head ? *head : gemm; }
};

/// The spatial sizes of a convolution with fewer than three of them, after those that it lacks.
Shape as_3d(std::span<const int64_t> values, int64_t missing);

// These throw an Error that says why if the kernels cannot do it.
Problem problem_of(const Group& group);
/// A convolution as an implicit GEMM, apart from its weights' map.
GemmInputs implicit_gemm_of(const Graph& graph, const Node& node);

}  // namespace rabbet::detail::cuda::hopper
