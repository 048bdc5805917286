// The ways to cut up a depthwise convolution for device/depthwise.cuh.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/codegen/planar_conv.h"

namespace rabbet::detail::cuda {

/// The channels that one copy moves: 16 bytes if it can, else 8 or 4. 0 if the operands allow none of these.
int64_t channels_in_a_copy(const PlanarConv& conv);

/// The threads that share a pixel to normalize it. 0 if the channels cannot be divided among them.
int64_t threads_per_pixel(const PlanarConv& conv);

/// The first five are those of DepthwiseTile.
struct DepthwiseTiling {
  int64_t vector_width = 1;
  int64_t columns = 1;
  int64_t channels = 32;
  int64_t threads_x = 1;
  int64_t stages = 3;
  int64_t strip_rows = 1;
  /// Under PDL a launch fills the first SMs that come free to the brim, and may leave the others idle. This has each
  /// block claim so much shared memory that an SM takes only its share.
  bool even = false;
  bool normalizes = false;  ///< It follows from the group, and is no part of the name.

  static DepthwiseTiling named(const std::string& name, bool normalizes);
  /// "t2x7-b64x2-s8-r14": a thread's tile, a block's, the stages and the strip's rows.
  std::string name() const;
  bool operator==(const DepthwiseTiling&) const = default;

  int64_t threads() const { return channels / vector_width * threads_x; }
  bool fits(const PlanarConv& conv, size_t most_shared_bytes) const;
  Shape blocks(const PlanarConv& conv) const;
  int64_t shared_bytes(const PlanarConv& conv, const DeviceProperties& device) const;
};

/// Whether some tiling fits on every GPU from sm_80 on.
bool can_be_tiled(const PlanarConv& conv, bool normalizes);
/// Best guess first.
std::vector<DepthwiseTiling> depthwise_tilings(const PlanarConv& conv, bool normalizes, const DeviceProperties& device,
                                               Tune effort);

}  // namespace rabbet::detail::cuda
