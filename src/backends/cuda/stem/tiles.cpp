// Divides a stem among blocks and warps, and sets up the kernel of device/tiles.cuh.
#include <algorithm>
#include <limits>

#include "backends/cuda/stem/problem.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_filter_registers = 104;

struct Config {
  int64_t warp_channels;
  int64_t warps;
  int64_t fetches;
  /// It can then overlap the tensor-core kernels after it, but the cache holds fewer loads in flight.
  bool small_cache;

  std::string name() const {
    return cat("tiles-c", warp_channels, "-w", warps, "-f", fetches, small_cache ? "-small-cache" : "");
  }
};

/// The most channels whose filters a warp can hold, without idle tensor cores.
int64_t widest_warp(const StemProblem& problem) {
  int64_t channels = 64;
  while (channels > 16 &&
         (problem.k_tiles() * channels / 4 > most_filter_registers || round_up(problem.channels(), 16) % channels != 0))
    channels /= 2;
  return channels;
}

/// A config, fitted to a problem and a device.
class Tiling {
 public:
  Tiling(const StemProblem& problem, const Config& config, const DeviceProperties& device)
      : problem_(problem), config_(config), processors_(device.processors) {
    const int64_t slices = ceil_div(problem.channels(), config.warp_channels);
    channel_blocks_ = ceil_div(slices, 4);
    channel_warps_ = ceil_div(slices, channel_blocks_);
    pixel_warps_ = config.warps / channel_warps_;
    // Each quarter of an SM has 512 registers a lane.
    const int64_t resident_warps = 4 * std::clamp<int64_t>(512 / round_up(registers(), 8), 2, 6);
    resident_blocks_ = resident_warps / (channel_warps_ * pixel_warps_);
    choose_tile(static_cast<int64_t>(device.max_shared_bytes_per_block) / resident_blocks_ - reserved_shared_bytes);
  }

  KernelSpec write(const Group& group) const {
    const int64_t vector_width = config_.warp_channels / 8;
    const int64_t store_width = problem_.after_pool ? 8 : vector_width;
    Writer writer(group);
    const Shape settings{config_.warp_channels, warp_pixels(), channel_warps_, pixel_warps_, config_.fetches};
    auto& params = writer.param<TilesParams<>>(problem_.kernel_type(group, "Tiles", settings, store_width), "kernel");
    const auto set = [](TileAxis& to, const StemProblem::Axis& axis, int64_t size) {
      to.result = fast_divmod(size);
      to.convolved = fast_divmod(axis.convolved_tile(size));
      to.patch = fast_divmod(axis.patch(size));
    };
    params.tiles = index_space<3>(tiles(tile_));
    set(params.height, problem_.y, tile_.height);
    set(params.width, problem_.x, tile_.width);
    params.patch_pitch = patch_pitch(tile_);
    params.patch_bytes = patch_bytes(tile_);
    problem_.call(writer, params.stem, group, vector_width, store_width);

    const int64_t blocks =
        std::clamp<int64_t>(processors_ * resident_blocks_ / channel_blocks_, 1, element_count(tiles(tile_)));
    KernelSpec spec =
        writer.finish({"stem/device/tiles.cuh"}, {threads(), resident_blocks_, problem_.has_constant_filters},
                      {{blocks, channel_blocks_, threads(), static_cast<size_t>(shared_bytes(tile_))}});
    spec.takes_most_shared_memory = config_.small_cache;
    return spec;
  }

 private:
  /// Of the result.
  struct Tile {
    int64_t height = 0;
    int64_t width = 0;
  };

  int64_t threads() const { return warp_size * channel_warps_ * pixel_warps_; }
  int64_t block_channels() const { return channel_warps_ * config_.warp_channels; }
  int64_t warp_pixels() const { return config_.warp_channels == 16 ? 32 : 16; }

  /// For the filters and their taps, the accumulators, the next patch, and addresses.
  int64_t registers() const {
    return problem_.k_tiles() * (config_.warp_channels / 4 + 1) + config_.warp_channels * warp_pixels() / 32 +
           4 * config_.fetches + 40;
  }

  Shape tiles(Tile tile) const {
    return {problem_.images, ceil_div(problem_.y.result, tile.height), ceil_div(problem_.x.result, tile.width)};
  }
  int64_t convolved_pixels(Tile tile) const {
    return problem_.y.convolved_tile(tile.height) * problem_.x.convolved_tile(tile.width);
  }

  /// In pixels. Where a K tile's taps lie in two rows, those of the second take the banks after those of the first.
  int64_t patch_pitch(Tile tile) const {
    const int64_t width = problem_.x.patch(tile.width);
    return width + ((problem_.x.filter + 3 * problem_.x.stride - width) & 15);
  }
  int64_t patch_bytes(Tile tile) const {
    return round_up(8 * (problem_.y.patch(tile.height) + 1) * patch_pitch(tile), 16);
  }
  int64_t shared_bytes(Tile tile) const {
    const int64_t kept_pixels = problem_.after_pool ? round_up(convolved_pixels(tile), warp_pixels()) : 0;
    return patch_bytes(tile) + kept_pixels * 2 * (block_channels() + 8);
  }

  /// A guess at the cycles of the busiest SM.
  double cycles(Tile tile) const {
    const int64_t pixels = round_up(convolved_pixels(tile), pixel_warps_ * warp_pixels());
    const int64_t mmas = pixels / 8 * (problem_.k_tiles() + 2) * block_channels() / 16;
    // A row of the patch begins and ends inside a sector.
    const int64_t fetched = problem_.y.patch(tile.height) * (problem_.x.patch(tile.width) + 8);
    const int64_t turns = ceil_div(element_count(tiles(tile)) * channel_blocks_, processors_);
    return static_cast<double>(turns) * (400 + 1.6 * static_cast<double>(mmas) + 0.5 * static_cast<double>(fetched));
  }

  void choose_tile(int64_t most_shared_bytes) {
    const auto fits = [&](Tile tile) {
      return tile.height <= problem_.y.result && tile.width <= problem_.x.result &&
             problem_.y.patch(tile.height) * problem_.x.patch(tile.width) <= config_.fetches * threads() &&
             shared_bytes(tile) <= most_shared_bytes;
    };
    double best = std::numeric_limits<double>::infinity();
    for (int64_t height = 1; fits({height, 1}); ++height) {
      for (Tile tile{height, 1}; fits(tile); ++tile.width) {
        if (cycles(tile) >= best) continue;
        best = cycles(tile);
        tile_ = tile;
      }
    }
    if (tile_.height == 0) fail("not even one pixel's patch fits a block");
  }

  const StemProblem& problem_;
  Config config_;
  int64_t processors_;
  int64_t channel_blocks_;
  int64_t channel_warps_;
  int64_t pixel_warps_;
  int64_t resident_blocks_;
  Tile tile_;
};

}  // namespace

std::vector<StemCandidate> tile_candidates(const StemProblem& problem, const DeviceProperties& device) {
  // Little work wants many warps with few filters each; much work wants large tiles, and each pixel loaded once.
  std::vector<Config> configs{{64, 4, 12, false}, {64, 4, 8, false}, {64, 4, 8, true},  {64, 8, 12, false},
                              {32, 8, 6, false},  {32, 4, 6, false}, {32, 8, 4, true},  {16, 8, 4, true},
                              {32, 4, 4, true},   {16, 4, 8, true},  {32, 8, 4, false}, {32, 8, 8, true}};
  if (problem.is_small_for(device)) std::ranges::rotate(configs, configs.begin() + std::ssize(configs) / 2);
  std::vector<StemCandidate> candidates;
  for (Config config : configs) {
    config.warp_channels = std::min(config.warp_channels, widest_warp(problem));
    if (!contains(candidates, config.name(), &StemCandidate::name))
      candidates.push_back(
          {config.name(), [=](const Group& group) { return Tiling(problem, config, device).write(group); }});
  }
  return candidates;
}

}  // namespace rabbet::detail::cuda
