// The parameters that the GEMM kernels of every architecture have in common.
#pragma once

#include <functional>

#include "backends/cuda/codegen/gemm_problem.h"

namespace rabbet::detail::cuda {

struct EpilogueForm {
  StoreMode mode;
  int64_t vector_width;
  bool maps_residual;
  /// For a result or a residual whose rows are so far apart.
  std::function<TensorMapSpec(int64_t)> map_of;
  bool has_whole_tiles = false;  ///< Along the columns.
};

/// Returns the parameters and the operation, as arguments.
std::string declare_epilogue(Writer& writer, const Graph& graph, const GemmProblem& gemm, const EpilogueForm& form);
std::vector<size_t> overwritable_of(const Group& group, const GemmProblem& gemm);

/// For results that leave the registers `width` at a time.
StoreMode direct_store_mode(const Graph& graph, const GemmProblem& gemm, int64_t width);

/// How a kernel counts K. Along it, each tap of B takes so many, and a column so many.
struct KLayout {
  int64_t tap_k;
  int64_t column_k;

  /// With `whole_tiles`, each tap starts a K tile.
  KLayout(const GemmInputs& inputs, bool whole_tiles);
};

/// Declares an array of GemmSource, and returns it.
std::string declare_sources(Writer& writer, const GemmChain& chain, bool whole_tiles);

/// Loads a kernel. For true f32, B is split ahead of it: once if it is constant, and else at each launch.
std::unique_ptr<Kernel> load_gemm(KernelSpec spec, const Group& group, const GemmChain& chain, bool whole_tiles,
                                  DeviceImpl& device);

}  // namespace rabbet::detail::cuda
