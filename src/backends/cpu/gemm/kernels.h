// The kernels of the cpu_gemm provider, and what they share.
#pragma once

#include <optional>

#include "backends/cpu/gemm/micro_kernels.h"
#include "plan/provider.h"

namespace rabbet::detail::cpu {

/// Any conv or matmul, quantised or not, with any epilogue. Weights that are no constant are packed a panel at a time,
/// once for each block of rows, or with `pack_first` all at once into the workspace.
std::unique_ptr<Kernel> make_blocked_product(const Group& group, bool pack_first);

/// A matmul with one row or one column, which reads its matrix once and so gains nothing from packing it.
bool suits_dot(const Group& group);
std::unique_ptr<Kernel> make_dot(const Group& group);

/// F(2x2, 3x3), which takes 16 multiplications where the plain way takes 36.
bool suits_winograd(const Group& group);
std::unique_ptr<Kernel> make_winograd(const Group& group);

/// A transposed convolution with a stride.
bool suits_phases(const Group& group);
std::unique_ptr<Kernel> make_phases(const Group& group);

/// One filter for each channel.
bool suits_depthwise(const Group& group);
std::unique_ptr<Kernel> make_depthwise(const Group& group);

/// Attention for a few queries, which reads each key in place and stops at their count.
bool suits_attention(std::span<const TensorSpec> operands);
std::unique_ptr<Kernel> make_attention(const Group& group);

std::unique_ptr<Kernel> make_recurrence(const Group& group);

/// A bias, a residual and a ReLU or clip that the micro-kernels apply on their way to the group's own output.
class RegisterEpilogue {
 public:
  /// Nothing unless that is the whole epilogue, and the output is dense with its columns innermost.
  static std::optional<RegisterEpilogue> of(Group group);

  /// For the results that begin at this column, and at this offset in the output.
  Finish at(const Launch& launch, int64_t column, int64_t offset) const;
  std::vector<size_t> overwritable() const { return overwritable_; }

 private:
  std::optional<size_t> bias_;
  std::optional<size_t> residual_;
  std::optional<Bounds> bounds_;
  int64_t element_bytes_ = 0;
  std::vector<size_t> overwritable_;
};

/// The place among the inputs of one of the anchor's operands.
size_t operand_input(const Group& group, size_t operand);

/// Threads that each own a part of the workspace, and take tasks as they become free.
class Workers {
 public:
  /// Has as many threads as this many multiplications are worth.
  explicit Workers(double multiplications);

  int64_t size() const { return size_; }
  /// Gives each thread this much, and returns the size of the workspace.
  size_t reserve(int64_t bytes);
  void run(const Launch& launch, int64_t tasks, const std::function<void(int64_t task, void* scratch)>& work) const;

 private:
  int64_t size_;
  int64_t scratch_bytes_ = 0;
};

/// A cut of a product into tasks.
struct Grid {
  int64_t row_blocks = 1;
  int64_t column_blocks = 1;

  /// Cuts finer, and the longer side first, until the threads have even shares of `items` such grids.
  void balance(const Workers& workers, int64_t items, int64_t rows, int64_t panels, int64_t panel_width);
  int64_t size() const { return row_blocks * column_blocks; }
};

}  // namespace rabbet::detail::cpu
