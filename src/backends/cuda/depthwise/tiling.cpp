#include "backends/cuda/depthwise/tiling.h"

#include "backends/cuda/codegen/tile_ranking.h"

#include <algorithm>

namespace rabbet::detail::cuda {
namespace {

using Tiling = DepthwiseTiling;

constexpr int64_t most_held_values = 224;  ///< With its addresses, a thread then has 255 registers.
constexpr int64_t most_open_rows = 31;
constexpr std::string_view even_suffix = "-even";

int64_t most_threads(const Tiling& tiling) { return tiling.normalizes ? 512 : 256; }

int64_t element_bytes(const PlanarConv& conv) { return static_cast<int64_t>(size_of(conv.input().dtype)); }

/// These two count the pixels that one block sees, which are as far apart as the dilation.
int64_t inputs_for(const Slide& slide, int64_t results) { return (results - 1) * slide.stride + slide.taps; }
int64_t results_of(const Slide& slide) { return ceil_div(slide.result_size, slide.dilation); }

int64_t open_rows(const PlanarConv& conv) { return ceil_div(conv.rows.taps, conv.rows.stride); }
int64_t rows_a_step(const PlanarConv& conv) { return std::min(conv.rows.taps, conv.rows.stride); }

int64_t held_values(const Tiling& tiling, const PlanarConv& conv) {
  return tiling.vector_width *
         (conv.taps() + open_rows(conv) * tiling.columns + inputs_for(conv.columns, tiling.columns));
}

int64_t registers_of(const Tiling& tiling, const PlanarConv& conv) {
  return std::clamp<int64_t>(held_values(tiling, conv) * 9 / 8 + 10, tiling.normalizes ? 128 : 0, 255);
}

int64_t stage_bytes(const Tiling& tiling, const PlanarConv& conv) {
  return rows_a_step(conv) * inputs_for(conv.columns, tiling.threads_x * tiling.columns) * tiling.channels *
         element_bytes(conv);
}

int64_t needed_shared_bytes(const Tiling& tiling, const PlanarConv& conv) {
  const int64_t gathered = tiling.normalizes ? tiling.strip_rows * tiling.threads_x * tiling.columns : 0;
  return tiling.stages * stage_bytes(tiling, conv) + tiling.channels * (conv.taps() + gathered) * element_bytes(conv);
}

/// The constants are counts from the kernel's SASS for sm_90.
BlockCost cost_of(const Tiling& tiling, const PlanarConv& conv) {
  const int64_t steps = std::min(tiling.strip_rows + open_rows(conv) - 1,
                                 ceil_div(conv.rows.size, conv.rows.stride * conv.rows.dilation));
  const int64_t setup = 300 + 20 * tiling.stages + conv.taps() + 2 * held_values(tiling, conv);
  const int64_t copies =
      ceil_div(stage_bytes(tiling, conv), tiling.threads() * channels_in_a_copy(conv) * element_bytes(conv));
  const int64_t step = 35 + 3 * open_rows(conv) + 6 * copies +
                       rows_a_step(conv) * inputs_for(conv.columns, tiling.columns) * (1 + tiling.vector_width);
  const int64_t row = tiling.columns * (5 + tiling.vector_width * (conv.taps() + (tiling.normalizes ? 10 : 2)));

  const int64_t run = std::min(tiling.channels, conv.channels()) * element_bytes(conv);
  const int64_t columns = std::min(tiling.threads_x * tiling.columns, results_of(conv.columns));
  const int64_t pixels = steps * rows_a_step(conv) * std::min(inputs_for(conv.columns, columns), conv.columns.size) +
                         tiling.strip_rows * columns + conv.taps();
  // Runs that split cache lines take more requests.
  const int64_t price_of_a_gap = tiling.channels >= conv.channels() || run % 128 == 0 ? 0 : run < 64 ? 64 : 32;
  return {.blocks = element_count(tiling.blocks(conv)),
          .threads = tiling.threads(),
          .registers = registers_of(tiling, conv),
          .shared_bytes = needed_shared_bytes(tiling, conv),
          .instructions = static_cast<double>(setup + steps * step + tiling.strip_rows * row),
          .bytes = static_cast<double>(pixels * (run + price_of_a_gap)),
          .stall_cycles = static_cast<double>(900 * ceil_div(steps, tiling.stages - 1) + 60 * steps)};
}

/// The shortest strips that cover the image with as few blocks as strips of about this height do.
int64_t evened_out(int64_t strip_rows, const PlanarConv& conv) {
  const int64_t rows = results_of(conv.rows);
  return ceil_div(rows, ceil_div(rows, std::max<int64_t>(strip_rows, 1)));
}

/// For each tile of a thread and each width in channels, the block and the strip that promise most. Best first.
std::vector<Tiling> ranked_tilings(const PlanarConv& conv, bool normalizes, const DeviceProperties& device) {
  const size_t most_shared_bytes = normalizes ? device.max_shared_bytes_per_block : usual_shared_bytes;
  Ranking<Tiling> ranking;
  const auto add_best_of = [&](Tiling tiling) {
    ranking.start_family();
    for (tiling.threads_x = 1; tiling.threads() <= most_threads(tiling); tiling.threads_x *= 2) {
      // About 300 bytes in flight for each thread hide the memory's latency.
      const int64_t thread_bytes = stage_bytes(tiling, conv) / tiling.threads();
      tiling.stages = thread_bytes <= 56 ? 8 : thread_bytes <= 128 ? 4 : 3;
      for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 28, 40, 56}) {
        tiling.strip_rows = evened_out(rows, conv);
        // Long strips that gather their results need the room.
        if (tiling.stages > 4 && !tiling.fits(conv, most_shared_bytes)) tiling.stages = 4;
        if (!tiling.fits(conv, most_shared_bytes)) break;
        ranking.offer(tiling, cost_of(tiling, conv).cycles(device));
      }
    }
  };
  for (const int64_t vector_width : {1, 2, 4}) {
    for (const int64_t columns : {1, 2, 4, 7, 8, 14}) {
      for (const int64_t channels : normalizes ? Shape{conv.channels()} : Shape{8, 16, 32, 48, 64, 96, 128, 256})
        add_best_of({.vector_width = vector_width, .columns = columns, .channels = channels, .normalizes = normalizes});
    }
  }
  return std::move(ranking).best_first();
}

}  // namespace

int64_t channels_in_a_copy(const PlanarConv& conv) {
  const OperandLayout& input = conv.input_layout;
  if (input.strides.back() != 1 || !is_row_major(conv.weight().shape, conv.weight().strides)) return 0;
  for (const int64_t bytes : {16, 8, 4}) {
    const int64_t channels = bytes / element_bytes(conv);
    if (conv.channels() % channels == 0 && input.is_vector(3, channels) && conv.weight().alignment >= bytes)
      return channels;
  }
  return 0;
}

int64_t threads_per_pixel(const PlanarConv& conv) {
  constexpr int64_t most_elements = 40;
  int64_t pixel_threads = vector_dividing(conv.channels() / channels_in_a_copy(conv), warp_size);
  // Fewer threads take fewer shuffles.
  while (pixel_threads > 4 && conv.channels() / pixel_threads < 16) pixel_threads /= 2;
  return conv.channels() / pixel_threads <= most_elements ? pixel_threads : 0;
}

Tiling Tiling::named(const std::string& name, bool normalizes) {
  const std::vector<int64_t> n = numbers_in(name, 6);
  return {n[0], n[1], n[2], n[3], n[4], n[5], name.ends_with(even_suffix), normalizes};
}

std::string Tiling::name() const {
  return cat('t', vector_width, 'x', columns, "-b", channels, 'x', threads_x, "-s", stages, "-r", strip_rows,
             even ? even_suffix : "");
}

bool Tiling::fits(const PlanarConv& conv, size_t most_shared_bytes) const {
  const int64_t copy_width = channels_in_a_copy(conv);
  const bool divides = copy_width % vector_width == 0 && channels % copy_width == 0 &&
                       (!normalizes || channels == conv.channels()) && conv.output_layout.is_vector(3, vector_width) &&
                       threads() % warp_size == 0;
  return divides && threads() <= most_threads(*this) && stages >= 2 && open_rows(conv) <= most_open_rows &&
         held_values(*this, conv) <= most_held_values &&
         round_up(threads(), 4 * warp_size) * registers_of(*this, conv) <= register_file &&
         needed_shared_bytes(*this, conv) <= most_shared_bytes;
}

Shape Tiling::blocks(const PlanarConv& conv) const {
  return {conv.images, conv.rows.dilation * ceil_div(results_of(conv.rows), strip_rows),
          conv.columns.dilation * ceil_div(results_of(conv.columns), threads_x * columns),
          ceil_div(conv.channels(), channels)};
}

int64_t Tiling::shared_bytes(const PlanarConv& conv, const DeviceProperties& device) const {
  const int64_t share = ceil_div(element_count(blocks(conv)), device.processors);
  const int64_t crowding_out = shared_bytes_of_processor(device) / (share + 1) + 1 - reserved_shared_bytes;
  return std::max(needed_shared_bytes(*this, conv), even ? crowding_out : 0);
}

bool can_be_tiled(const PlanarConv& conv, bool normalizes) {
  Tiling smallest{.channels = normalizes ? conv.channels() : warp_size, .stages = 4, .normalizes = normalizes};
  while (smallest.threads() % warp_size != 0) smallest.threads_x *= 2;
  return smallest.fits(conv, usual_shared_bytes);
}

std::vector<Tiling> depthwise_tilings(const PlanarConv& conv, bool normalizes, const DeviceProperties& device,
                                      Tune effort) {
  const std::vector<Tiling> ranked = ranked_tilings(conv, normalizes, device);
  std::vector<Tiling> chosen;
  const auto add = [&](const Tiling& tiling) {
    if (!contains(chosen, tiling) && tiling.fits(conv, device.max_shared_bytes_per_block)) chosen.push_back(tiling);
  };
  const auto add_best_with_new = [&](const auto& trait) {
    const auto found =
        std::ranges::find_if(ranked, [&](const Tiling& tiling) { return !contains(chosen, trait(tiling), trait); });
    if (found != ranked.end()) add(*found);
  };
  // Seven columns and eight, or one and two, differ in little but how they divide the image.
  const auto thread_tile = [](const Tiling& tiling) {
    return std::pair(tiling.vector_width, round_up(tiling.columns, 2));
  };
  const size_t thread_tiles = effort == Tune::full ? 6 : effort == Tune::quick ? 4 : 1;
  for (size_t i = 0; i < thread_tiles; ++i) add_best_with_new(thread_tile);
  if (effort == Tune::off) return chosen;

  const size_t favourites = std::min<size_t>(effort == Tune::full ? 3 : 1, chosen.size());
  for (size_t i = 0; i < favourites; ++i) {
    Tiling variant = chosen[i];
    const BlockCost cost = cost_of(variant, conv);
    variant.even = Target::gpu(device).has_pdl && ceil_div(cost.blocks, device.processors) < cost.most_resident(device);
    add(variant);
    variant = chosen[i];
    variant.strip_rows = evened_out(ceil_div(variant.strip_rows, 2), conv);
    add(variant);
    variant.strip_rows = evened_out(2 * chosen[i].strip_rows, conv);
    if (effort == Tune::full && i < 2) add(variant);
  }
  for (int i = 0; effort == Tune::full && i < 2; ++i)
    add_best_with_new([](const Tiling& tiling) { return tiling.channels; });
  return chosen;
}

}  // namespace rabbet::detail::cuda
