// The right-hand operand of a blocked product, in the form that its micro-kernel reads.
#pragma once

#include <array>

#include "backends/cpu/gemm/micro_kernels.h"
#include "backends/cpu/gemm/operands.h"
#include "plan/provider.h"

namespace rabbet::detail::cpu {

/// Each panel is one micro-kernel wide, and is a row of runs along the depth. The last run is filled up with zeros.
/// A packing may hold on to them after its kernel has gone.
class Panels {
 public:
  /// The addresses of the `inputs`.
  using Sources = std::span<const void* const>;

  virtual ~Panels() = default;
  /// The depth begins with a run.
  virtual void pack(Sources from, int64_t item, int64_t panel, Range depth, void* to) const = 0;
  virtual void multiply(const PanelProduct& product, void* scratch) const = 0;

  int64_t count() const { return ceil_div(operands->n, width); }
  Range columns(int64_t panel) const { return {panel * width, std::min(operands->n, (panel + 1) * width)}; }
  int64_t offset(int64_t item, int64_t panel, int64_t depth) const {
    return ((item * count() + panel) * ceil_div(operands->k, run) + depth / run) * run_bytes;
  }
  int64_t bytes() const { return offset(operands->distinct_rights, 0, 0); }
  std::array<const void*, 3> sources(const Launch& launch) const;
  void pack_all(Sources from, void* to) const;

  std::shared_ptr<const Operands> operands;
  std::vector<size_t> inputs;
  std::string format;  ///< Of a Packing.
  DType left_type = DType::f32;
  DType sum_type = DType::f32;
  int64_t width = 0;
  int64_t run = 1;
  int64_t run_bytes = 0;
  /// The most that `multiply` should take at once.
  int64_t max_depth = 384;
  /// What `multiply` needs for each step of the depth.
  int64_t scratch_row_bytes = 0;
};

std::shared_ptr<const Panels> make_panels(const Group& group);
/// Whether they can be packed once, when the plan is built.
bool has_constant_panels(const Group& group);
/// Whether there are panels for a PackedMatMul of this type.
bool suits_codes(BlockFormat format, DType dtype);

}  // namespace rabbet::detail::cpu
