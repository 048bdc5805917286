#include "backends/cuda/hopper/tiling.h"

#include <algorithm>

#include "backends/cuda/codegen/gemm_operands.h"
#include "backends/cuda/hopper/codes.h"

namespace rabbet::detail::cuda::hopper {
namespace {

Tiling usual(Tiling tiling) {
  tiling.usual = true;
  return tiling;
}

void add_multicast(std::vector<Tiling>& tilings) {
  for (Tiling tiling : std::vector(tilings)) {
    tiling.multicast = true;
    tiling.usual = tiling.usual && tiling.ping_pong;
    if (tiling.ctas_per_sm == 1 && tiling.n >= 128 && tiling.m() >= 128) tilings.push_back(tiling);
  }
}

void add_split_k(std::vector<Tiling>& tilings) {
  for (const auto& [warpgroups, n] : {std::pair(1, 32), {1, 64}, {1, 128}, {2, 64}, {2, 128}}) {
    for (const int64_t splits : {1, 2, 3, 4, 6, 8}) {
      const bool is_usual =
          splits == 1 ? warpgroups * n <= 128 : n == 64 && splits % (2 * warpgroups) == 0 && splits < 8;
      if (splits > 4 && warpgroups * n > 128) continue;
      for (const int64_t ctas_per_sm : {2, 1, 3})
        tilings.push_back({warpgroups, 1, n, false, ctas_per_sm, splits, false, is_usual});
    }
  }
}

const std::vector<Tiling>& plain_tilings() {
  static const auto* const list = [] {
    // warpgroups, M tiles, N, ping-pong, CTAs an SM
    auto* tilings = new std::vector<Tiling>{usual({1, 1, 64, false, 2}),
                                            {1, 1, 64, false, 3},
                                            usual({1, 1, 128, false, 2}),
                                            {1, 2, 64, false, 2},
                                            {2, 1, 64, false, 2},
                                            {2, 1, 128, false, 2},
                                            {1, 1, 64, true},
                                            usual({1, 1, 128, true}),
                                            {1, 1, 256, true},
                                            usual({1, 2, 64, true}),
                                            usual({1, 2, 128, true}),
                                            {1, 4, 64, true},
                                            usual({2, 1, 128, true}),
                                            {2, 1, 128},
                                            usual({2, 1, 192}),
                                            usual({2, 1, 256}),
                                            {2, 2, 64},
                                            {2, 2, 128},
                                            {3, 1, 64},
                                            usual({3, 1, 128}),
                                            usual({3, 1, 192}),
                                            {1, 1, 192, false, 2},
                                            {1, 1, 192, true}};
    add_multicast(*tilings);
    add_split_k(*tilings);
    return tilings;
  }();
  return *list;
}

const std::vector<Tiling>& back_to_back_tilings() {
  static const auto* const list =
      new std::vector<Tiling>{usual({2, 1, 128}), usual({3, 1, 64}), usual({1, 1, 128, false, 2}), usual({2, 1, 256}),
                              {3, 1, 128},        {2, 1, 64},        {1, 1, 64, false, 2}};
  return *list;
}

/// Multicast seldom pays in integers, whose kernels are also slower to compile.
const std::vector<Tiling>& integer_tilings() {
  static const auto* const list = [] {
    auto* tilings = new std::vector(plain_tilings());
    for (Tiling& tiling : *tilings) {
      const bool is_small_ping_pong = tiling.ping_pong && tiling.m() == wgmma_m;
      tiling.usual = tiling.usual && !tiling.multicast && tiling.n != 192 && !is_small_ping_pong;
    }
    tilings->push_back({.warpgroups = 1, .m_tiles = 1, .n = 128, .ping_pong = true, .usual = true, .keeps_b = true});
    return tilings;
  }();
  return *list;
}

/// A tile of GEMM 0 is a whole K tile of GEMM 1.
const std::vector<Tiling>& back_to_back_tilings_of_codes() {
  static const auto* const list =
      new std::vector<Tiling>{usual({3, 1, 128}), usual({2, 1, 128}), usual({1, 1, 128, false, 2})};
  return *list;
}

const std::vector<Tiling>& split_f32_tilings() {
  static const auto* const list = [] {
    auto* tilings = new std::vector<Tiling>{
        usual({2, 1, 128}),          usual({2, 1, 192}),           usual({3, 1, 128}), usual({3, 1, 64}),
        usual({1, 1, 64, false, 2}), usual({1, 1, 128, false, 2}), {2, 1, 64}};
    for (const int64_t warpgroups : {1, 2}) {
      for (const int64_t splits : {1, 2, 3, 4, 6, 8})
        tilings->push_back({warpgroups, 1, 64, false, 3 - warpgroups, splits, false, splits != 3 && splits != 6});
    }
    return tilings;
  }();
  return *list;
}

/// Partial sums take up to 96 more registers, and another warpgroup must be there to multiply while they are added.
const std::vector<Tiling>& fp8_tilings() {
  static const auto* const list = [] {
    auto* tilings = new std::vector<Tiling>{
        usual({2, 1, 128}),    usual({3, 1, 128}),       usual({2, 2, 128}),           usual({2, 1, 192}),
        usual({2, 1, 256}),    usual({1, 2, 128, true}), usual({1, 2, 128, false, 2}), usual({1, 1, 128, false, 2}),
        {1, 1, 192, false, 2}, {1, 1, 192, true},        usual({1, 1, 64, false, 2})};
    add_multicast(*tilings);
    add_split_k(*tilings);
    return tilings;
  }();
  return *list;
}

/// A tile holds a whole sequence.
const std::vector<Tiling>& attention_tilings() {
  static const auto* const list =
      new std::vector<Tiling>{usual({1, 1, 192, true}), usual({2, 1, 192}), usual({1, 2, 192, true})};
  return *list;
}

const std::vector<Tiling>& tilings_for(const Problem& problem) {
  if (problem.gemm1) return problem.has_codes() ? back_to_back_tilings_of_codes() : back_to_back_tilings();
  if (problem.splits_f32) return split_f32_tilings();
  if (problem.attention) return attention_tilings();
  if (problem.has_codes()) return is_8bit_float(problem.dtype) ? fp8_tilings() : integer_tilings();
  return plain_tilings();
}

/// What the accumulators leave for residuals.
int64_t spare_registers(const Problem& problem, const Tiling& tiling) {
  const int64_t registers = gives_up_registers(problem, tiling)
                                ? tiling.consumer_registers()
                                : 512 / ceil_div(tiling.ctas_per_sm * (tiling.warps() + 1), 4) / 8 * 8;
  int64_t taken = tiling.m_tiles * tiling.n / 2 + 24;
  if (is_8bit_float(problem.dtype)) taken += tiling.n > 192 ? 64 : tiling.n / 2;
  if (problem.splits_f32) taken += 96;
  if (problem.gemm1)
    taken += round_up(problem.gemm1->n(), box_columns) / 2 + (problem.head ? problem.head->n() / 2 : 0) + 16;
  return registers - taken;
}

/// In units of four f32.
int64_t residuals_ahead(const Problem& problem, const Tiling& tiling, int64_t n) {
  return std::clamp<int64_t>(spare_registers(problem, tiling) / 8 * 2, 2, tiling.m_tiles * n / 8);
}

/// For each warp.
int64_t buffers_for(int64_t subtiles, bool has_residual) {
  return has_residual || subtiles < 3 ? subtiles : 2 - subtiles % 2;
}

/// Whole cache lines by TMA, from a word a lane, or else runs of up to 16 bytes, which take no shared memory.
Schedule::Store store_for_codes(const GemmProblem& gemm, const Problem& problem, const Graph& graph,
                                const Tiling& tiling, int64_t n) {
  const auto bytes = static_cast<int64_t>(size_of(graph[gemm.epilogue.result].dtype));
  const bool has_residual = gemm.epilogue.residual != no_node;
  const bool reorders = can_pack_codes(gemm, graph);
  const int64_t line = box_row_bytes / bytes;
  if (!tiling.keeps_b && (bytes == 2 || (bytes == 1 && reorders)) && n % line == 0 && gemm.n() >= line &&
      (!gemm.stored || direct_store_mode(graph, gemm, vector_bytes / bytes) == StoreMode::vector) &&
      (!has_residual || size_of(gemm.epilogue.residual_type()) == bytes)) {
    const int64_t buffers = gemm.stored || has_residual ? buffers_for(tiling.m_tiles * n / line, has_residual) : 0;
    return {gemm.stored ? StoreMode::tma : StoreMode::none, buffers, 0, 4 / bytes};
  }
  int64_t run = reorders ? vector_bytes / bytes : 2;
  while (run > 2 && direct_store_mode(graph, gemm, run) == StoreMode::scalar) run /= 2;
  const int64_t registers =
      ceil_div(tiling.m_tiles * run * static_cast<int64_t>(size_of(gemm.epilogue.residual_type())), 2);
  const int64_t ahead = std::clamp<int64_t>((spare_registers(problem, tiling) - 12) / registers, 1, n / (4 * run));
  return {direct_store_mode(graph, gemm, run), 0, has_residual ? ahead : 0, run};
}

Schedule::Store store_for(const GemmProblem& gemm, const Problem& problem, const Graph& graph, const Tiling& tiling,
                          int64_t n) {
  const Node& result = graph[gemm.epilogue.result];
  const int64_t row_stride = gemm.epilogue.row_stride(gemm.epilogue.result).value_or(1);
  const StoreMode by_four = gemm.stored ? direct_store_mode(graph, gemm, 4) : StoreMode::none;
  if (tiling.splits > 0) return {by_four};
  if (problem.has_codes()) return store_for_codes(gemm, problem, graph, tiling, n);
  if (problem.dtype == DType::f32) {
    const bool is_last_of_two = problem.gemm1 && &gemm != &problem.gemm;
    return {by_four, 0,
            gemm.epilogue.residual == no_node ? 0
            : is_last_of_two                  ? 4
                                              : residuals_ahead(problem, tiling, n)};
  }
  const bool suits_tma = size_of(result.dtype) == 2 && direct_store_mode(graph, gemm, 8) == StoreMode::vector;
  // Only results that come in pairs can feed another GEMM or a norm.
  if (!suits_tma && by_four == StoreMode::vector && !problem.gemm1 && !problem.norm) return {by_four};
  const StoreMode mode = !gemm.stored ? StoreMode::none
                         : suits_tma  ? StoreMode::tma
                                      : direct_store_mode(graph, gemm, 2);
  const int64_t subtiles = tiling.m_tiles * n / box_columns;
  if (gemm.epilogue.residual != no_node) return {mode, subtiles};
  const bool is_one_run = gemm.n() <= n && row_stride == gemm.n() && row_stride % 16 == 0;
  if (mode == StoreMode::tma && is_one_run && row_stride % box_columns != 0) return {StoreMode::bulk, subtiles};
  return {mode, mode == StoreMode::tma ? buffers_for(subtiles, false) : 0};
}

/// In a stage. Split weights take two boxes.
int64_t b_rows(const Problem& problem, int64_t n) { return problem.splits_f32 ? 2 * n : n; }

/// It only orders the candidates. An SM multiplies 2,048 pairs a cycle, and loads about 50 bytes from the L2 cache.
double predicted_cycles(const Problem& problem, const Schedule& schedule, int processors) {
  const Tiling& tiling = schedule.tiling;
  const auto area = static_cast<double>(tiling.m() * tiling.n);
  const int64_t weights = tiling.keeps_b ? 0 : b_rows(problem, tiling.n) / (tiling.multicast ? 2 : 1);
  const int64_t loaded = box_row_bytes * (tiling.m() + weights);
  double k_tile = std::max(problem.splits_f32 ? area / 10 + 1.5 * static_cast<double>(tiling.m()) : area / 32,
                           static_cast<double>(loaded) / 50);
  // Promotion leaves the tensor cores idle, unless another warpgroup is in its mainloop.
  if (is_8bit_float(problem.dtype) && tiling.warpgroups == 1) k_tile *= 1.4;
  const double epilogue = area * static_cast<double>(3 + problem.epilogue_instructions) / 100;
  const auto turns = [&](int64_t ctas) { return static_cast<double>(ceil_div(ctas, processors)); };
  if (tiling.splits > 0) {
    const auto splits = static_cast<double>(tiling.splits);
    const double exchange = tiling.splits > 1 ? 500 + area / 16 : 0;
    const auto k_tiles = static_cast<double>(ceil_div(problem.gemm.k_tiles(), tiling.splits));
    return turns(schedule.ctas) * (k_tiles * k_tile + 1.5 * epilogue / splits + exchange);
  }
  const double count = turns(schedule.tiles * (tiling.multicast ? 2 : 1)) *
                       static_cast<double>(problem.gemm1 ? problem.gemm.n() / tiling.n : 1);
  const double mainloop = static_cast<double>(problem.gemm.k_tiles()) * k_tile;
  const double head =
      problem.head
          ? turns(schedule.tiles) *
                static_cast<double>(problem.head->k_tiles() * box_row_bytes * (tiling.m() + schedule.mainloop_n)) / 50
          : 0;
  // Boxes whose rows straddle cache lines are several times slower to store.
  const bool straddles = schedule.store.mode == StoreMode::tma && problem.gemm.n() % box_columns != 0;
  const double finishing = epilogue + 400 + (straddles ? area / 8 : 0);
  const bool overlaps = tiling.ping_pong || tiling.ctas_per_sm > 1;
  return 300 + head +
         (overlaps ? count * std::max(mainloop, finishing) + std::min(mainloop, finishing)
                   : count * (mainloop + finishing));
}

/// It takes about 64 registers, of the 512 that the warps of a scheduler share.
bool suits_prologue(const Tiling& tiling) {
  const int64_t warps = ceil_div(tiling.ctas_per_sm * (tiling.warps() + 1), 4);
  return tiling.m_tiles == 1 && !tiling.multicast && warps * (tiling.n / 2 + 64) <= 512;
}

bool suits(const Tiling& tiling, const Problem& problem) {
  const GemmProblem& gemm = problem.gemm;
  const bool mn_major = problem.first().inputs[0].b_mn_major;
  if (mn_major && (tiling.multicast || tiling.n < box_columns)) return false;
  if (tiling.splits > gemm.k_tiles() || (tiling.multicast && (gemm.k_tiles() < 4 || gemm.m <= 1024))) return false;
  if (tiling.keeps_b) {
    const bool has_one_b = problem.has_constant_weights && gemm.batch == 1 && gemm.n() <= tiling.n;
    if (!has_one_b || gemm.k_tiles() <= 4) return false;
  }
  if (problem.attention) return tiling.m() == round_up(gemm.m, wgmma_m);
  if (const auto& norm = problem.norm) {
    if (tiling.splits > 0 || (norm->is_stored && tiling.ctas_per_sm > 1)) return false;
    if (norm->comes_first && ceil_div(gemm.n(), tiling.n) > most_moment_parts) return false;
  }
  if (problem.sums && tiling.splits > 0) return false;
  if (gemm.prologue && !suits_prologue(tiling)) return false;
  const GemmInputs& first = gemm.inputs[0];
  if (first.groups == Groups::mixed) return tiling.n == block_filters && tiling.splits == 0;
  if (first.groups == Groups::apart) return first.group_filters % tiling.n == 0;
  if (problem.gemm1) return gemm.n() % tiling.n == 0;
  return tiling.n < gemm.n() + box_columns;
}

/// The accumulators of both GEMMs, the first one's results and those of a head are live at once.
bool has_registers_for_gemm1(const Tiling& tiling, int64_t n1, int64_t head_registers) {
  constexpr int64_t other_registers = 56;
  return (tiling.n + n1) / 2 + head_registers + other_registers <= tiling.consumer_registers();
}

std::optional<Schedule> schedule_of(const Tiling& tiling, const Problem& problem, const Group& group,
                                    const Target& target) {
  const int processors = target.processors;
  if (!suits(tiling, problem)) return std::nullopt;
  const GemmProblem& gemm = problem.gemm;
  Schedule schedule{tiling, store_for(gemm, problem, group.graph, tiling, tiling.n)};
  schedule.mainloop_n = problem.head ? problem.head->n() : tiling.n;
  if (problem.attention) schedule.store.buffers = 2 * tiling.m_tiles;  // keys and values
  const int64_t cluster = tiling.multicast ? 2 : 1;
  schedule.tiles_m = ceil_div(gemm.m, tiling.m() * cluster);
  schedule.tiles_n = problem.gemm1 ? 1 : ceil_div(gemm.n(), tiling.n);
  schedule.tiles = gemm.batch * schedule.tiles_m * schedule.tiles_n;

  int64_t useful_stages = most_stages;
  int64_t fewest_stages = 2;
  int64_t partials_bytes = 0;
  if (tiling.splits > 0) {
    schedule.ctas = schedule.tiles * tiling.splits;
    if (schedule.ctas > 4 * processors) return std::nullopt;
    useful_stages = ceil_div(gemm.k_tiles(), tiling.splits);
    if (tiling.splits > 1) partials_bytes = round_up(tiling.m() * tiling.n / unit_elements, tiling.splits) * unit_bytes;
  } else {
    schedule.ctas = cluster * std::min(schedule.tiles, std::max<int64_t>(processors * tiling.ctas_per_sm / cluster, 1));
    if (problem.sums) {
      schedule.ctas -= schedule.ctas % (cluster * schedule.tiles_n);  // so that each keeps to its columns
      if (schedule.ctas == 0 || schedule.store.mode != StoreMode::tma) return std::nullopt;
    }
    if (!problem.gemm1) useful_stages = gemm.k_tiles() * ceil_div(schedule.tiles * cluster, schedule.ctas);
  }
  if (tiling.keeps_b) fewest_stages = useful_stages = gemm.k_tiles();
  if (problem.gemm1) {
    schedule.n1 = round_up(problem.gemm1->n(), box_columns);
    if (std::max(schedule.n1, tiling.n) > tiling.m() + schedule.mainloop_n ||
        !has_registers_for_gemm1(tiling, schedule.n1,
                                 problem.head ? schedule.mainloop_n * 16 / gemm.inputs[0].k_tile() : 0))
      return std::nullopt;
    // Only codes that could leave by TMA come as A fragments.
    if (problem.has_codes() && schedule.store.mode != StoreMode::tma && schedule.store.mode != StoreMode::none)
      return std::nullopt;
    if (problem.has_codes() && gemm.epilogue.residual != no_node && schedule.store.mode == StoreMode::tma)
      schedule.store.buffers *= 2;  // so that residuals load ahead
    schedule.store1 = store_for(*problem.gemm1, problem, group.graph, tiling, schedule.n1);
    fewest_stages = std::max(fewest_stages, std::max(tiling.n, schedule.mainloop_n) / gemm.inputs[0].k_tile());
  }

  const int64_t stage_bytes = (tiling.m() + b_rows(problem, schedule.mainloop_n)) * box_row_bytes;
  const int64_t other_bytes = barrier_bytes + partials_bytes +
                              tiling.warps() * (schedule.store.buffers + schedule.store1.buffers) * subtile_bytes;
  const int64_t room = (shared_bytes_for(tiling.ctas_per_sm, target) - other_bytes) / stage_bytes;
  if (room < std::min(fewest_stages, useful_stages)) return std::nullopt;
  schedule.stages = std::min({room, useful_stages, int64_t{most_stages}});
  schedule.shared_bytes = other_bytes + schedule.stages * stage_bytes;
  schedule.predicted_cycles = predicted_cycles(problem, schedule, processors);
  return schedule;
}

}  // namespace

std::string Tiling::name() const {
  return cat(m(), 'x', n, m_tiles > 1 ? cat("-m", m_tiles) : "", ping_pong ? "-pingpong" : "",
             multicast ? "-multicast" : "", keeps_b ? "-resident" : "", splits > 0 ? cat("-splitk", splits) : "",
             ctas_per_sm > 1 ? cat("-ctas", ctas_per_sm) : "");
}

int64_t Tiling::consumer_registers() const {
  constexpr int64_t producer_registers = 40;
  const int64_t consumers = warps() / warpgroup_warps;
  const int64_t at_launch = 512 / (ctas_per_sm * (consumers + 1)) / 8 * 8;
  return (at_launch * (consumers + 1) - producer_registers) / consumers / 8 * 8;
}

bool gives_up_registers(const Problem& problem, const Tiling& tiling) {
  const bool has_partial_sums = problem.splits_f32 || is_8bit_float(problem.dtype);
  // An epilogue in 8 bits holds each column's scale and bias.
  const bool holds_scales = problem.has_codes() && tiling.ctas_per_sm == 1 && tiling.n * tiling.m_tiles >= 128;
  return problem.gemm1 || ((has_partial_sums || holds_scales) && tiling.splits == 0) || tiling.m_tiles * tiling.n > 256;
}

// A back-to-back GEMM has no tiles across, so it needs rows for every SM. It rereads its weights for each tile.
// A prologue is repeated for each tile across, and with few rows a step of its own costs little.
// Attention fixes the tiles, which must be well filled, and enough for most SMs.
bool pays(const Problem& problem, int64_t processors) {
  const GemmProblem& gemm = problem.gemm;
  if (gemm.prologue) return gemm.n() <= 384 && gemm.m > wgmma_m;
  if (problem.attention)
    return 3 * gemm.m > 2 * round_up(gemm.m, wgmma_m) && 2 * gemm.batch * gemm.n() / (3 * box_columns) >= processors;
  return !problem.gemm1 || (gemm.m >= wgmma_m * processors && gemm.n() * gemm.k_tiles() <= 4096);
}

std::vector<Schedule> schedules_for(const Problem& problem, const Group& group, const Target& target) {
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : tilings_for(problem)) {
    if (const auto schedule = schedule_of(tiling, problem, group, target)) schedules.push_back(*schedule);
  }
  std::ranges::stable_sort(schedules, {}, &Schedule::predicted_cycles);
  return schedules;
}

}  // namespace rabbet::detail::cuda::hopper
