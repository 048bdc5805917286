// How the kernel of device/slab_reduce.cuh walks its tensors.
#pragma once

#include <map>
#include <optional>

#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {

struct SlabLayout {
  /// Nothing unless the group reduces an image's pixels, and perhaps runs of its channels, which are last.
  /// With `is_narrow`, slabs have about half as many channels, so there are twice the clusters.
  static std::optional<SlabLayout> of(const Group& group, const Target& target, bool is_narrow);

  /// As the kernel spells it.
  std::string access(const OperandLayout& operand) const;

  std::map<NodeId, OperandLayout> operands;  ///< Over the images, the groups, a group's channels and the pixels.
  int64_t images = 1;
  int64_t groups = 1;
  int64_t group_size = 1;
  int64_t pixels = 1;
  int64_t slab_size = 0;
  int64_t ctas = 1;   ///< Of a cluster.
  int64_t turns = 0;  ///< The pixels that a thread holds, or 0 if it reads them in each pass.

  int64_t slabs() const { return groups * group_size / slab_size; }
};

KernelSpec generate_slabs(const Group& group, const SlabLayout& slabs);

}  // namespace rabbet::detail::cuda
