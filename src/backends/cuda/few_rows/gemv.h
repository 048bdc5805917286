#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backends/cuda/few_rows/packed_operands.h"

namespace rabbet::detail::cuda {

/// A GEMM of a few rows and constant weights, dense or packed, for device/gemv.cuh. Its prologue is any elementwise
/// work and sums over those rows, such as a norm. Its epilogue is any elementwise work on the product, or on equal
/// slices of its columns.
class Gemv {
 public:
  static std::optional<Gemv> of(const Group& group, const Target& target);

  std::unique_ptr<Kernel> build(DeviceImpl& device) const;

 private:
  class Code;

  Gemv(const Group& group, NodeId matmul);

  /// What a CTA takes.
  struct Share {
    int64_t tiles, stages, shared_bytes;
    bool refills;  ///< Whether its weights outgrow its stages.
  };

  bool can_read_weights() const;
  Share share_on(const Target& target) const;
  KernelSpec write(const Target& target) const;
  bool is_row_work(NodeId id, bool in_prologue) const;
  /// Of a value that has the rows, or one row for all.
  std::optional<int64_t> row_stride(NodeId id) const;
  int64_t rows() const;
  int64_t parts() const { return n_ / width_; }
  int64_t vectors() const;

  const Group* group_;
  NodeId matmul_;
  std::optional<PackedInputs> packed_;
  int64_t m_, n_, k_;
  int64_t width_;
  std::set<NodeId> prologue_;  ///< Each with the inputs that it reads.
  std::set<NodeId> epilogue_;
};

}  // namespace rabbet::detail::cuda
