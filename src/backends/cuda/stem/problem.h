// Recognises the start of an image network: work on each pixel, a convolution of up to four channels, and a max pool.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/codegen/channel_chain.h"
#include "backends/cuda/codegen/epilogue.h"

namespace rabbet::detail::cuda {

struct StemProblem {
  /// The geometry along y or x. No pool is like a pool of one cell.
  struct Axis {
    int64_t image, convolved, result;
    int64_t filter, stride, dilation, padding;
    int64_t pool = 1, pool_stride = 1, pool_padding = 0;

    /// What a tile of the result needs of the convolution, and of the image.
    int64_t convolved_tile(int64_t tile) const { return (tile - 1) * pool_stride + pool; }
    int64_t patch(int64_t tile) const { return (convolved_tile(tile) - 1) * stride + (filter - 1) * dilation + 1; }
  };

  /// Nothing for a group of another form.
  static std::optional<StemProblem> of(const Group& group);

  int64_t channels() const { return epilogue.columns(); }
  /// Whether latency matters more than throughput.
  bool is_small_for(const DeviceProperties& device) const {
    return images * y.image * x.image <= int64_t{1024} * device.processors;
  }
  /// Of the tensor cores, for each pixel.
  int64_t steps() const { return ceil_div(y.filter * x.filter, 4); }

  /// Declares a kernel whose first member is the `Stem` of device/stem.cuh, and adds that member's words. `settings`
  /// are its other template arguments. It stores `stored_lanes` channels at a time.
  void declare(Writer& writer, const Group& group, std::string_view kernel, const std::vector<int64_t>& settings,
               int64_t stored_lanes) const;
  /// Calls it, once all its words are added. A thread sums `summed_lanes` channels.
  void call(Writer& writer, const Group& group, int64_t summed_lanes, int64_t stored_lanes) const;

  ChannelChain before;  ///< From the image, which is an input.
  Axes image_order;     ///< The image's axes as the convolution sees them.
  NodeId filters;
  bool has_constant_filters;
  Epilogue epilogue;
  std::optional<ChannelChain> after_pool;
  int64_t images;
  Axis y, x;
};

/// One of the kernels, with its settings.
struct StemCandidate {
  std::string name;
  std::function<Program(const Group&)> write;
};

// The settings of each kernel that apply to a problem, best guess first.
std::vector<StemCandidate> tile_candidates(const StemProblem& problem, const DeviceProperties& device);
std::vector<StemCandidate> strip_candidates(const StemProblem& problem, const DeviceProperties& device);

}  // namespace rabbet::detail::cuda
