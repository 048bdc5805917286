// A global pool and the classifier after it, as one kernel.
#pragma once

#include <optional>

#include "backends/cuda/codegen/channel_chain.h"
#include "backends/cuda/codegen/epilogue.h"
#include "graph/contraction.h"

namespace rabbet::detail::cuda {

struct PooledRow {
  /// Nothing for a merged group of another form, or with more work than a launch costs.
  static std::optional<PooledRow> of(const Group& group, int processors);

  KernelSpec write(const Group& group) const;

  NodeId features;
  int64_t image_stride;
  int64_t pixel_stride;
  int64_t pixels;
  ChannelChain scaling;  ///< From the sums over the pixels to the GEMM's A.
  Gemm gemm;
  Epilogue epilogue;
};

}  // namespace rabbet::detail::cuda
