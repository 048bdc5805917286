#pragma once

#include <cublasLt.h>

#include <mutex>
#include <vector>

#include "backends/cuda/runtime/device.h"
#include "graph/contraction.h"
#include "plan/provider.h"

namespace rabbet::detail::cuda {

std::string cublaslt_version();
/// The group's epilogue, if cuBLASLt can fuse it.
std::optional<LinearEpilogue> cublaslt_epilogue(const Group& group);

/// A group's GEMM and epilogue, as cuBLASLt's descriptors.
class LtProblem {
 public:
  LtProblem(const Group& group, DeviceImpl& device);

  /// The heuristic's suggestions, best first.
  std::vector<cublasLtMatmulHeuristicResult_t> suggestions(size_t workspace_limit) const;
  void launch(const cublasLtMatmulHeuristicResult_t& choice, const Launch& launch) const;

 private:
  struct Matrix {
    size_t input = 0;
    std::uint32_t alignment = 0;
    Owned<cublasLtMatrixLayout_t> layout{nullptr, nullptr};
  };
  static constexpr size_t absent = SIZE_MAX;

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, const T& value) const;

  CUcontext context_;
  cublasLtHandle_t handle_;
  DType sum_type_;
  Owned<cublasLtMatmulDesc_t> operation_{nullptr, nullptr};
  Matrix a_;
  Matrix b_;
  Matrix result_;
  size_t bias_ = absent;
  size_t residual_ = absent;
  mutable std::mutex mutex_;  ///< The bias's address is set in the shared descriptor.
};

}  // namespace rabbet::detail::cuda
