// Recognises the start of an image network: work on each pixel, a convolution of up to four channels, and a max pool.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/codegen/channel_chain.h"
#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/stem/device/params.h"

namespace rabbet::detail::cuda {

struct StemProblem {
  /// No pool is like a pool of one cell.
  struct Axis : StemAxis {
    int64_t filter, pool;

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
  /// For each pixel.
  int64_t k_tiles() const { return ceil_div(y.filter * x.filter, 4); }

  /// The type of a kernel over the `Stem` of device/stem.cuh. `settings` are its other template arguments.
  std::string kernel_type(const Group& group, std::string_view kernel, const Shape& settings,
                          int64_t store_width) const;
  /// Fills in the parameters of `p.kernel`, and calls it.
  void call(Writer& writer, StemParams<>& params, const Group& group, int64_t epilogue_width,
            int64_t store_width) const;

  ChannelChain before;  ///< From the image, which is an input.
  Axes image_order;     ///< The image's axes as the convolution sees them.
  NodeId filters;
  bool has_constant_filters;
  bool is_tf32;  ///< Only the strips take that.
  Epilogue epilogue;
  std::optional<ChannelChain> after_pool;
  int64_t images;
  Axis y, x;
};

/// One of the kernels, with its settings.
struct StemCandidate {
  std::string name;
  std::function<KernelSpec(const Group&)> write;
};

bool has_strips(const StemProblem& problem, const Target& target);

// The settings of each kernel that apply to a problem, best guess first.
std::vector<StemCandidate> tile_candidates(const StemProblem& problem, const DeviceProperties& device);
std::vector<StemCandidate> strip_candidates(const StemProblem& problem, const DeviceProperties& device);

}  // namespace rabbet::detail::cuda
