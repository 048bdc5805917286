// What the kernels on Hopper fuse beside a chain of GEMMs.
#pragma once

#include <array>
#include <set>

#include "backends/cuda/codegen/gemm_problem.h"
#include "backends/cuda/codegen/row_norm.h"
#include "backends/cuda/hopper/device/params.h"

namespace rabbet::detail::cuda::hopper {

/// Self-attention that follows from a GEMM's result alone: see device/attention_epilogue.cuh.
struct FusedAttention {
  NodeId node;
  Shape thirds;  ///< Of the result, that Q, K and V are.
};

/// A GEMM's part in a norm: see device/deferred_norm.cuh.
struct NormPart {
  bool comes_first;
  RowNorm norm;
  bool is_stored = false;  ///< By the second GEMM, as its second output. Its last input is the norm's source.
  int64_t part_width = 0;  ///< The first GEMM's tile's.
};

/// What a GEMM adds up over its rows: see device/column_sums.cuh.
struct SummedTerms {
  NodeId stored = no_node;  ///< In the place of the epilogue's result, which it may be.
  std::vector<NodeId> terms = {};
  std::set<NodeId> work = {};  ///< From that result to the others.
};

struct Problem : GemmChain {
  std::optional<FusedAttention> attention = {};  ///< The GEMM's batch is then the sequences.
  std::optional<NormPart> norm = {};
  std::optional<SummedTerms> sums = {};
  /// Whether the first and the last tap along a row of the filter have zeros for one of their two pixels.
  std::array<bool, 2> half_taps = {};
};

/// What leads to some values, as a group with all the inputs of the whole. Nodes keep their places, so the others
/// become inputs that nothing reads.
Group part_of(Group group, std::vector<NodeId> outputs);

/// Throws an Error that says why if the kernels cannot do it.
Problem problem_of(const Group& group);

}  // namespace rabbet::detail::cuda::hopper
