// The elementwise nodes after a conv or a matmul, for kernels that cannot apply them in registers.
#pragma once

#include "backends/cpu/fused/tile_interpreter.h"
#include "backends/cpu/loops/range.h"
#include "plan/provider.h"

namespace rabbet::detail::cpu {

/// The axis that is a product's columns: a conv's channels, or a matmul's last. The others, in order, are its rows.
size_t column_axis(const Group& group);

/// Finishes blocks of a product while they are in the cache, and writes the group's outputs.
class BlockEpilogue {
 public:
  /// Blocks hold values of `type`, in rows of at most `max_columns` that lie `pitch` apart.
  BlockEpilogue(const Group& group, DType type, int64_t pitch, int64_t max_columns);
  void run(const Launch& launch, const void* block, Range rows, Range columns) const;

 private:
  TileInterpreter interpreter_;
  int64_t pitch_;
  int64_t element_bytes_;
  Loops rows_;
  Loops columns_;
  Section by_column_ = 0;
  Section body_ = 0;
};

using KernelBuilder = std::function<std::unique_ptr<Kernel>(const Group&)>;

/// Runs the anchor alone, as `build_anchor` makes it, and then the rest of the group as a map over its whole result.
std::unique_ptr<Kernel> with_separate_epilogue(const Group& group, const KernelBuilder& build_anchor);

}  // namespace rabbet::detail::cpu
