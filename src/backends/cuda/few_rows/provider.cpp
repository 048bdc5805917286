// GEMMs whose cost is reading their weights. Sets up the kernel of device/few_rows.cuh, and offers its two kin.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/few_rows/device/params.h"
#include "backends/cuda/few_rows/gemv.h"
#include "backends/cuda/few_rows/pooled_row.h"
#include "graph/contraction.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_block_rows = 16;
/// More rows take further blocks, which read the weights again. That is cheap only for small weights.
constexpr int64_t most_rows = 64;
constexpr int64_t most_reread_weights = 1 << 22;

/// What a candidate's name says.
struct Config {
  int64_t columns;  ///< Of a block.
  int64_t k_tiles;  ///< That a warp has in flight.
  /// It can then overlap the tensor-core kernels around it, but the cache holds fewer loads in flight.
  bool small_cache;

  std::string name() const { return cat('n', columns, "-k", k_tile * k_tiles, small_cache ? "-small-cache" : ""); }

  static std::vector<Config> all() {
    std::vector<Config> configs;
    for (const int64_t columns : {8, 16, 32}) {
      for (const int64_t k_tiles : {2, 4, 8}) {
        if (columns * k_tiles > 128) continue;
        for (const bool small_cache : {true, false}) configs.push_back({columns, k_tiles, small_cache});
      }
    }
    return configs;
  }
};

struct Problem {
  Gemm gemm;
  Epilogue epilogue;

  static std::optional<Problem> of(const Group& group) {
    const std::optional<Gemm> gemm = as_gemm(group);
    if (!gemm || gemm->batch != 1 || !is_16bit_float(group.anchor()->dtype) || group.graph.outputs.size() != 1)
      return std::nullopt;
    const int64_t rereads = (gemm->m - 1) / most_block_rows;
    if (gemm->m > most_rows || rereads * gemm->n * gemm->k > most_reread_weights) return std::nullopt;
    const std::optional<Epilogue> epilogue = Epilogue::of(group, group.graph.outputs[0], true);
    return epilogue ? std::optional(Problem{*gemm, *epilogue}) : std::nullopt;
  }

  static Problem required(const Group& group) {
    std::optional<Problem> problem = of(group);
    if (!problem || !problem->is_aligned(group)) fail("it is not a GEMM of few rows");
    return std::move(*problem);
  }

  bool is_aligned(const Group& group) const {
    const auto is_vector = [&](NodeId id) { return group.graph[id].alignment == vector_bytes; };
    return gemm.a.column_stride == 1 && gemm.b.row_stride == 1 && gemm.k % 8 == 0 && gemm.a.row_stride % 8 == 0 &&
           (gemm.n == 1 || gemm.b.column_stride % 8 == 0) && std::ranges::all_of(group.anchor()->operands, is_vector);
  }

  int64_t block_rows() const { return gemm.m <= 8 ? 8 : most_block_rows; }
  int64_t row_blocks() const { return ceil_div(gemm.m, block_rows()); }
  int64_t all_k_tiles() const { return ceil_div(gemm.k, k_tile); }

  /// Lower is likelier to be fast. Wide blocks share their loads of the rows, as long as every SM has one.
  int64_t rank(const Config& config, int64_t processors) const {
    const int64_t blocks_an_sm = ceil_div(gemm.n, 8) * row_blocks() / processors;
    const int64_t columns = blocks_an_sm >= 8 && gemm.m > 4 ? 32 : blocks_an_sm >= 2 ? 16 : 8;
    const int64_t k_tiles = all_k_tiles() <= 16 ? 2 : all_k_tiles() <= 64 ? 4 : 8;
    const bool streams = blocks_an_sm >= 8;
    const auto ratio = [](int64_t a, int64_t b) { return std::max(a, b) / std::min(a, b); };
    return 3 * ratio(config.columns, columns) + 2 * ratio(config.k_tiles, k_tiles) +
           (config.small_cache == streams ? 2 : 0);
  }

  KernelSpec write(const Group& group, const Config& config) const {
    const Graph& graph = group.graph;
    const Node& matmul = *group.anchor();
    const bool has_residual = epilogue.residual != no_node;
    Writer writer(group);
    auto& params =
        writer.param<FewRowsParams<>>(instance("FewRows", matmul.dtype, epilogue.bias_type(), group.output(0).dtype,
                                               has_residual, block_rows(), config.columns / 8, config.k_tiles),
                                      "kernel");
    writer.bind(params.a, matmul.operands[0], {gemm.a.row_stride});
    writer.bind(params.b, matmul.operands[1], {gemm.b.column_stride});
    writer.bind(params.result, graph.outputs[0], {gemm.c.row_stride, gemm.c.column_stride});
    writer.bind(params.bias, epilogue.bias);
    if (has_residual) writer.bind(params.residual, epilogue.residual, {*epilogue.row_stride(epilogue.residual)});
    std::tie(params.m, params.n, params.k) = std::tie(gemm.m, gemm.n, gemm.k);
    writer.define_immediates();
    writer.line("p.kernel(", epilogue.write(writer, 1), ");");

    // The operands in flight must leave room in a thread's registers.
    const int64_t warp_limit =
        (config.columns + block_rows()) * config.k_tiles / 2 > 80 ? few_rows_most_warps / 2 : few_rows_most_warps;
    const int64_t shares = ceil_div(all_k_tiles(), config.k_tiles);
    const int64_t warps = ceil_div(shares, ceil_div(shares, warp_limit));
    const size_t shared_bytes = warps * block_rows() * config.columns * sizeof(float);
    KernelSpec spec =
        writer.finish({"few_rows/device/few_rows.cuh"},
                      {.most_threads = warp_size * warp_limit,
                       .least_blocks = 1,
                       .waits_by_itself = graph.operand(matmul, 1).as<Input>().constant},
                      {{ceil_div(gemm.n, config.columns), row_blocks(), warp_size * warps, shared_bytes}});
    spec.takes_most_shared_memory = config.small_cache;
    return spec;
  }
};

class FewRowsProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "few_rows"; }

  Fit accepts(const Group& group, const Target& target) const override {
    const std::optional<Problem> problem = Problem::of(group);
    if (target.has_mma_sync && Gemv::of(group)) return {};
    if (!problem) return Fit::declined();
    const Gemm& gemm = problem->gemm;
    if (!target.has_mma_sync) return Fit::declined("it needs sm_80 or later");
    if (gemm.a.column_stride != 1 || gemm.b.row_stride != 1)
      return Fit::declined("both operands must be dense along the inner axis");
    if (!problem->is_aligned(group)) return Fit::declined("the inner axis must be made of aligned 16-byte vectors");
    return fits_32_bits(group) ? Fit{} : Fit::declined("it counts elements in 32 bits");
  }

  Fit accepts_merged(const Group& group, const Target& target) const override {
    if (target.has_mma_sync && Gemv::of(group)) return {};
    return target.has_clusters && PooledRow::of(group, target.processors) ? Fit{} : Fit::declined();
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    std::vector<std::string> names = Gemv::of(group) ? std::vector<std::string>{"gemv"} : std::vector<std::string>{};
    if (group.merged) return names.empty() ? std::vector<std::string>{"pooled"} : names;
    const std::optional<Problem> problem = Problem::of(group);
    if (!problem || !problem->is_aligned(group)) return names;
    std::vector<Config> configs = Config::all();
    std::ranges::stable_sort(
        configs, {}, [&](const Config& config) { return problem->rank(config, device.properties().processors); });
    for (const Config& config : std::span(configs).first(effort == Tune::full ? configs.size() : 4))
      names.push_back(config.name());
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    if (candidate == "gemv") {
      const std::optional<Gemv> gemv = Gemv::of(group);
      if (!gemv) fail("it is not a GEMM of a few rows and constant weights");
      return load(gemv->write(device.target()), device);
    }
    if (group.merged) {
      const std::optional<PooledRow> pooled = PooledRow::of(group, device.properties().processors);
      if (!pooled) fail("it is not a global pool and a GEMM for a few images");
      return load(pooled->write(group), device);
    }
    const std::vector<Config> configs = Config::all();
    const auto config = std::ranges::find(configs, candidate, &Config::name);
    if (config == configs.end()) fail("it has no candidate named ", candidate);
    return load(Problem::required(group).write(group, *config), device);
  }
};

}  // namespace

const Provider& few_rows_provider() { return immortal<FewRowsProvider>(); }

}  // namespace rabbet::detail::cuda
