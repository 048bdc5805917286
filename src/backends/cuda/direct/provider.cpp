// Convolutions in true f32 over a few input channels, with any elementwise work after them.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/planar_conv.h"
#include "backends/cuda/codegen/tile_ranking.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_channels = 16;
constexpr int64_t most_depth = 400;
constexpr int64_t quad = 4;

int64_t gemm_k_of(const PlanarConv& conv) { return conv.channels() * conv.taps(); }

/// The kernel copies its weights in the order in which they lie, and takes the input to lie likewise.
bool has_channels_last(const PlanarConv& conv) {
  const Node& weight = conv.weight();
  if (!is_channels_last(weight.shape, weight.strides)) return false;
  return !is_row_major(weight.shape, weight.strides) || conv.output_layout.strides[3] == 1;
}

/// As DirectTile in device/direct.cuh.
struct Tile {
  int64_t pixels = quad;
  int64_t filters = quad;
  int64_t filter_threads = 1;
  int64_t column_threads = 8;
  int64_t row_threads = 4;
  int64_t passes = 1;

  static Tile named(const std::string& name) {
    const std::vector<int64_t> n = numbers_in(name, 6);
    return {n[0], n[1], n[2], n[3], n[4], n[5]};
  }
  /// "t4x8-b4x8x4-p2": a thread's tile, a block's threads, and the passes.
  std::string name() const {
    return cat('t', pixels, 'x', filters, "-b", filter_threads, 'x', column_threads, 'x', row_threads, "-p", passes);
  }

  int64_t threads() const { return filter_threads * column_threads * row_threads; }
  int64_t columns() const { return column_threads * pixels; }
  int64_t block_filters() const { return passes * filter_threads * filters; }
  int64_t patch_size(const PlanarConv& conv) const {
    return conv.channels() * conv.rows.reach(row_threads) * round_up(conv.columns.reach(columns()), quad);
  }
  int64_t shared_bytes(const PlanarConv& conv) const {
    return int64_t{sizeof(float)} * (patch_size(conv) + gemm_k_of(conv) * (block_filters() + quad));
  }
  Shape blocks(const PlanarConv& conv) const {
    return {conv.images, ceil_div(conv.rows.result_size, row_threads), ceil_div(conv.columns.result_size, columns()),
            ceil_div(conv.filters(), block_filters())};
  }

  bool fits(const PlanarConv& conv) const {
    return pixels % quad == 0 && filters % quad == 0 && pixels * filters <= 64 && conv.columns.reach(pixels) <= 64 &&
           threads() <= 256 && shared_bytes(conv) <= int64_t{usual_shared_bytes};
  }

  /// The constants are counts from the kernel's SASS for sm_90.
  BlockCost cost(const PlanarConv& conv, bool channels_last) const {
    const int64_t acc = pixels * filters;
    const int64_t window = conv.columns.reach(pixels);
    const int64_t copied = patch_size(conv) + block_filters() * gemm_k_of(conv);
    const int64_t setup = 100 + (20 * patch_size(conv) + 10 * block_filters() * gemm_k_of(conv)) / threads();
    // A load from shared memory is priced at two instructions, since four schedulers share it.
    const int64_t pass =
        40 + 3 * acc + gemm_k_of(conv) * (acc + filters / 2) + conv.channels() * conv.rows.taps * window / 2;
    // Stores cost more where a warp's lanes fill only short runs.
    const int64_t run = channels_last ? (filter_threads * quad < conv.filters() ? filter_threads : 32) * quad
                                      : std::min<int64_t>(columns(), 32) * quad / pixels;
    const double stored = static_cast<double>(passes * acc * threads()) * (1 + 16.0 / static_cast<double>(run));
    return {.blocks = element_count(blocks(conv)),
            .threads = threads(),
            .registers = acc + window + 40,
            .shared_bytes = shared_bytes(conv),
            .instructions = static_cast<double>(setup + passes * pass),
            .bytes = sizeof(float) * (static_cast<double>(copied) + stored),
            .stall_cycles = 900};
  }
};

/// For each tile of a thread and each number of passes, the block that promises most. Best first.
std::vector<Tile> ranked_tiles(const PlanarConv& conv, const DeviceProperties& device) {
  const bool channels_last = has_channels_last(conv);
  Ranking<Tile> ranking;
  const auto add_best_of = [&](Tile tile) {
    ranking.start_family();
    for (const int64_t threads : {256, 128, 64, 32}) {
      for (tile.filter_threads = 1; tile.filter_threads <= 16; tile.filter_threads *= 2) {
        for (tile.row_threads = 1; tile.filter_threads * tile.row_threads <= threads; tile.row_threads *= 2) {
          tile.column_threads = threads / (tile.filter_threads * tile.row_threads);
          if (!tile.fits(conv)) continue;
          ranking.offer(tile, tile.cost(conv, channels_last).cycles(device));
        }
      }
    }
  };
  for (const int64_t pixels : {4, 8}) {
    for (const int64_t filters : {4, 8, 16}) {
      for (const int64_t passes : {1, 2, 4}) add_best_of({.pixels = pixels, .filters = filters, .passes = passes});
    }
  }
  return std::move(ranking).best_first();
}

KernelSpec write_kernel(const Group& group, const PlanarConv& conv, const Tile& tile) {
  const int64_t vector_width = vector_dividing(conv.filters(), quad);
  const OperandLayout& result = conv.output_layout;
  const bool stores_filters = result.strides[3] == 1 && result.is_vector(3, vector_width);
  const bool stores_pixels = conv.columns.result_size % quad == 0 && result.is_vector(2, quad);

  Writer writer(group);
  const std::string type = cat(
      "Direct<", group.output(0).dtype, ", ", conv.channels(), ", Slide", conv.rows.spelled(), ", Slide",
      conv.columns.spelled(), ", DirectTile{",
      join(Shape{tile.pixels, tile.filters, tile.filter_threads, tile.column_threads, tile.row_threads, tile.passes},
           ", "),
      "}, DirectLayout{", has_channels_last(conv), ", ", vector_width, ", ", stores_filters, ", ", stores_pixels, ", ",
      conv.weight().as<Input>().constant, "}>");
  const Shape blocks = tile.blocks(conv);
  conv.declare(writer, type, blocks, tile.row_threads);
  writer.line("p.kernel(", conv.write_lambdas(writer, vector_width), ");");
  return writer.finish({"direct/device/direct.cuh"}, {.most_threads = tile.threads(), .waits_by_itself = true},
                       {{element_count(blocks), 1, tile.threads(), static_cast<size_t>(tile.shared_bytes(conv))}});
}

class DirectProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "direct"; }

  Fit accepts(const Group& group, const Target& target) const override {
    const Node* anchor = group.anchor();
    if (!group.anchored_by<Conv>() || anchor->dtype != DType::f32 || anchor->as<Conv>().groups != 1)
      return Fit::declined();
    if (!target.has_mma_sync) return Fit::declined("it needs sm_80 or later");
    const std::optional<PlanarConv> conv = PlanarConv::of(group);
    if (!conv) return Fit::declined(PlanarConv::requirement);
    if (conv->channels() > most_channels || gemm_k_of(*conv) > most_depth)
      return Fit::declined(
          cat("it takes up to ", most_channels, " channels, and ", most_depth, " weights in a filter"));
    if (!has_channels_last(*conv) && !is_row_major(conv->weight().shape, conv->weight().strides))
      return Fit::declined("the weights must be dense");
    if (!Tile().fits(*conv)) return Fit::declined("neighbouring results read too wide a patch");
    return {};
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    const size_t most = effort == Tune::full ? 16 : effort == Tune::quick ? 4 : 1;
    std::vector<std::string> names;
    for (const Tile& tile : ranked_tiles(*PlanarConv::of(group), device.properties())) {
      if (names.size() < most) names.push_back(tile.name());
    }
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const PlanarConv conv = *PlanarConv::of(group);
    const Tile tile = Tile::named(candidate);
    if (!tile.fits(conv)) fail("the tile ", candidate, " does not fit this convolution");
    return load(write_kernel(group, conv, tile), device);
  }
};

}  // namespace

const Provider& direct_provider() { return immortal<DirectProvider>(); }

}  // namespace rabbet::detail::cuda
