#include "backends/cuda/hopper/tiling.h"

#include <algorithm>
#include <array>

namespace rabbet::detail::cuda::hopper {
namespace {

Tiling usual(Tiling tiling) {
  tiling.usual = true;
  return tiling;
}

const std::vector<Tiling>& plain_tilings() {
  static const auto* const list = [] {
    // groups, slabs, columns, teams, share
    auto* tilings = new std::vector<Tiling>{usual({1, 1, 64, 1, 2}),
                                            {1, 1, 64, 1, 3},
                                            usual({1, 1, 128, 1, 2}),
                                            {1, 2, 64, 1, 2},
                                            {2, 1, 64, 1, 2},
                                            {2, 1, 128, 1, 2},
                                            {1, 1, 64, 2},
                                            usual({1, 1, 128, 2}),
                                            {1, 1, 256, 2},
                                            usual({1, 2, 64, 2}),
                                            usual({1, 2, 128, 2}),
                                            {1, 4, 64, 2},
                                            usual({2, 1, 128, 2}),
                                            {2, 1, 128},
                                            usual({2, 1, 192}),
                                            usual({2, 1, 256}),
                                            {2, 2, 64},
                                            {2, 2, 128},
                                            {3, 1, 64},
                                            usual({3, 1, 128}),
                                            usual({3, 1, 192}),
                                            {1, 1, 192, 1, 2},
                                            {1, 1, 192, 2}};
    for (Tiling tiling : std::vector(*tilings)) {
      tiling.paired = true;
      tiling.usual = tiling.usual && tiling.teams == 2;
      if (tiling.share == 1 && tiling.columns >= 128 && tiling.rows() >= 128) tilings->push_back(tiling);
    }
    for (const auto& [groups, columns] : {std::pair(1, 32), {1, 64}, {1, 128}, {2, 64}, {2, 128}}) {
      for (const int64_t parts : {1, 2, 3, 4, 6, 8}) {
        const bool is_usual =
            parts == 1 ? groups * columns <= 128 : columns == 64 && parts % (2 * groups) == 0 && parts < 8;
        if (parts > 4 && groups * columns > 128) continue;
        for (const int64_t share : {2, 1, 3})
          tilings->push_back({groups, 1, columns, 1, share, parts, false, is_usual});
      }
    }
    return tilings;
  }();
  return *list;
}

const std::vector<Tiling>& chained_tilings() {
  static const auto* const list =
      new std::vector<Tiling>{usual({2, 1, 128}), usual({3, 1, 64}), usual({1, 1, 128, 1, 2}), usual({2, 1, 256}),
                              {3, 1, 128},        {2, 1, 64},        {1, 1, 64, 1, 2}};
  return *list;
}

Schedule::Outlet outlet_for(const Layer& layer, const Group& group, const Tiling& tiling, int64_t columns) {
  const Node& result = group.graph[layer.epilogue.result];
  const int64_t row_stride = layer.epilogue.row_stride(layer.epilogue.result).value_or(1);
  const auto is_aligned_for = [&](int64_t lanes) {
    return layer.columns() % lanes == 0 && row_stride % lanes == 0 &&
           result.alignment >= std::min<size_t>(lanes * size_of(result.dtype), vector_bytes);
  };
  const Exit direct = is_aligned_for(tiling.parts > 0 ? 4 : 2) ? Exit::vectors : Exit::scalars;
  if (tiling.parts > 0) return {direct};
  const Exit exit = !layer.stored                                     ? Exit::nowhere
                    : size_of(result.dtype) == 2 && is_aligned_for(8) ? Exit::boxes
                                                                      : direct;
  const int64_t chunks = tiling.slabs * columns / box_columns;
  if (layer.epilogue.residual != no_node) return {exit, chunks};
  const bool is_one_run = layer.columns() <= columns && row_stride == layer.columns() && row_stride % 16 == 0;
  if (exit == Exit::boxes && is_one_run && row_stride % box_columns != 0) return {Exit::runs, chunks};
  return {exit, exit != Exit::boxes ? 0 : chunks < 3 ? chunks : 2 - chunks % 2};
}

/// It only orders the candidates. An SM multiplies 2,048 pairs a cycle, and loads about 50 bytes from the L2 cache.
double predicted_cycles(const Problem& problem, const Schedule& schedule, int processors) {
  const Tiling& tiling = schedule.tiling;
  const auto area = static_cast<double>(tiling.rows() * tiling.columns);
  const int64_t loaded = box_row_bytes * (tiling.rows() + tiling.columns / (tiling.paired ? 2 : 1));
  const double step = std::max(area / 32, static_cast<double>(loaded) / 50);
  const double epilogue = area * static_cast<double>(3 + problem.epilogue_instructions) / 100;
  const auto turns = [&](int64_t blocks) { return static_cast<double>(ceil_div(blocks, processors)); };
  if (tiling.parts > 0) {
    const auto parts = static_cast<double>(tiling.parts);
    const double exchange = tiling.parts > 1 ? 500 + area / 16 : 0;
    const auto steps = static_cast<double>(ceil_div(problem.layer.steps(), tiling.parts));
    return turns(schedule.blocks) * (steps * step + 1.5 * epilogue / parts + exchange);
  }
  const double count = turns(schedule.tiles * (tiling.paired ? 2 : 1)) *
                       static_cast<double>(problem.sequel ? problem.layer.columns() / tiling.columns : 1);
  const double multiplying = static_cast<double>(problem.layer.steps()) * step;
  // Boxes whose rows straddle cache lines are several times slower to store.
  const bool straddles = schedule.outlet.exit == Exit::boxes && problem.layer.columns() % box_columns != 0;
  const double finishing = epilogue + 400 + (straddles ? area / 8 : 0);
  const bool overlaps = tiling.teams * tiling.share > 1;
  return 300 + (overlaps ? count * std::max(multiplying, finishing) + std::min(multiplying, finishing)
                         : count * (multiplying + finishing));
}

bool suits(const Tiling& tiling, const Problem& problem) {
  const Layer& layer = problem.layer;
  const bool across = layer.terms[0].right_across;
  if (across && (tiling.paired || tiling.columns < box_columns)) return false;
  if (tiling.parts > layer.steps() || (tiling.paired && (layer.steps() < 4 || layer.rows <= 1024))) return false;
  if (problem.sequel) return layer.columns() % tiling.columns == 0;
  return tiling.columns < layer.columns() + box_columns;
}

/// The sums of both products and the first one's results are live at once.
bool has_registers_for_sequel(const Tiling& tiling, int64_t sequel_columns) {
  constexpr int64_t other_registers = 56;
  return (tiling.columns + sequel_columns) / 2 + other_registers <= tiling.chained_registers();
}

std::optional<Schedule> schedule_of(const Tiling& tiling, const Problem& problem, const Group& group, int processors) {
  if (!suits(tiling, problem)) return std::nullopt;
  const Layer& layer = problem.layer;
  Schedule schedule{tiling, outlet_for(layer, group, tiling, tiling.columns)};
  const int64_t cluster = tiling.paired ? 2 : 1;
  schedule.row_tiles = ceil_div(layer.rows, tiling.rows() * cluster);
  schedule.column_tiles = problem.sequel ? 1 : ceil_div(layer.columns(), tiling.columns);
  schedule.tiles = layer.planes * schedule.row_tiles * schedule.column_tiles;

  int64_t useful_stages = most_stages;
  int64_t fewest_stages = 2;
  int64_t inbox_bytes = 0;
  if (tiling.parts > 0) {
    schedule.blocks = schedule.tiles * tiling.parts;
    if (schedule.blocks > 4 * processors) return std::nullopt;
    useful_stages = ceil_div(layer.steps(), tiling.parts);
    if (tiling.parts > 1) inbox_bytes = round_up(tiling.rows() * tiling.columns / unit_sums, tiling.parts) * unit_bytes;
  } else {
    schedule.blocks = cluster * std::min(schedule.tiles, std::max<int64_t>(processors * tiling.share / cluster, 1));
    if (!problem.sequel) useful_stages = layer.steps() * ceil_div(schedule.tiles * cluster, schedule.blocks);
  }
  if (problem.sequel) {
    schedule.sequel_columns = round_up(problem.sequel->columns(), box_columns);
    if (schedule.sequel_columns > tiling.rows() + tiling.columns ||
        !has_registers_for_sequel(tiling, schedule.sequel_columns)) {
      return std::nullopt;
    }
    schedule.sequel_outlet = outlet_for(*problem.sequel, group, tiling, schedule.sequel_columns);
    fewest_stages = std::max(fewest_stages, tiling.columns / box_columns);
  }

  const int64_t stage_bytes = (tiling.rows() + tiling.columns) * box_row_bytes;
  const int64_t other_bytes = barrier_bytes + inbox_bytes +
                              tiling.warps() * (schedule.outlet.buffers + schedule.sequel_outlet.buffers) * chunk_bytes;
  const int64_t room = (shared_bytes_for(tiling.share) - other_bytes) / stage_bytes;
  if (room < std::min(fewest_stages, useful_stages)) return std::nullopt;
  schedule.stages = std::min({room, useful_stages, int64_t{most_stages}});
  schedule.shared_bytes = other_bytes + schedule.stages * stage_bytes;
  schedule.predicted_cycles = predicted_cycles(problem, schedule, processors);
  return schedule;
}

}  // namespace

std::string Tiling::name() const {
  return cat(rows(), 'x', columns, slabs > 1 ? cat("-slabs", slabs) : "", teams > 1 ? "-teams" : "",
             paired ? "-pair" : "", parts > 0 ? cat("-split", parts) : "", share > 1 ? cat("-share", share) : "");
}

int64_t Tiling::chained_registers() const {
  constexpr int64_t loader_registers = 40;
  const int64_t at_launch = 512 / (share * (groups + 1)) / 8 * 8;
  return (at_launch * (groups + 1) - loader_registers) / groups / 8 * 8;
}

std::vector<Schedule> schedules_for(const Problem& problem, const Group& group, int processors) {
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : problem.sequel ? chained_tilings() : plain_tilings()) {
    if (const auto schedule = schedule_of(tiling, problem, group, processors)) schedules.push_back(*schedule);
  }
  std::ranges::stable_sort(schedules, {}, &Schedule::predicted_cycles);
  return schedules;
}

}  // namespace rabbet::detail::cuda::hopper
