// The parameters that the GEMM and the halo kernel have in common.
#pragma once

#include <functional>

#include "backends/cuda/hopper/problem.h"

namespace rabbet::detail::cuda::hopper {

TensorMapSpec with_box(TensorMapSpec spec, int64_t rows, int64_t lines = 1);

struct EpilogueForm {
  StoreMode mode;
  int64_t vector_width;
  bool maps_residual;
  /// For a result or a residual whose rows are so far apart.
  std::function<TensorMapSpec(int64_t)> map_of;
};

/// Returns the parameters and the operation, as arguments.
std::string declare_epilogue(Writer& writer, const Graph& graph, const GemmProblem& gemm, const EpilogueForm& form);
std::vector<size_t> overwritable_of(const Group& group, const GemmProblem& gemm);

/// As a kernel spells it.
std::string name_of(Groups groups);
void bind_groups(Writer& writer, GroupParams& params, const Graph& graph, const GemmInputs& inputs);
/// Spreads the weights of mixed groups over their blocks' spans.
Packing block_diagonal(const Group& group, const GemmInputs& inputs, DeviceImpl& device);

}  // namespace rabbet::detail::cuda::hopper
