// GEMMs whose cost is reading their weights. Sets up the kernel of device/few_rows.cuh, and offers its kin.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/few_rows/device/params.h"
#include "backends/cuda/few_rows/gemv.h"
#include "backends/cuda/few_rows/pooled_row.h"
#include "backends/cuda/few_rows/unpack.h"
#include "graph/contraction.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_block_rows = 16;
/// More rows take further blocks, which read the weights again. That is cheap only for small weights.
constexpr int64_t most_rows = 64;
constexpr int64_t most_reread_weights = 1 << 22;
/// Packed weights of any size are read up to three times. A fourth costs more than unpacking them for a GEMM.
constexpr int64_t most_packed_rows = 3 * most_block_rows;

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
  std::optional<PackedInputs> packed;

  static std::optional<Problem> of(const Group& group) {
    if (group.anchor() == nullptr || group.graph.outputs.size() != 1) return std::nullopt;
    const bool is_packed = group.anchored_by<PackedMatMul>();
    const std::optional<Gemm> gemm = is_packed ? as_packed_gemm(group) : as_gemm(group);
    if (!gemm || gemm->batch != 1) return std::nullopt;
    const std::optional<PackedInputs> packed = PackedInputs::of(group, *group.anchor());
    const int64_t rereads = (gemm->m - 1) / most_block_rows;
    const bool suits_dense = is_16bit_float(group.anchor()->dtype) && gemm->m <= most_rows &&
                             rereads * gemm->n * gemm->k <= most_reread_weights;
    if (is_packed ? !packed : !suits_dense) return std::nullopt;
    const std::optional<Epilogue> epilogue = Epilogue::of(group, group.graph.outputs[0], true);
    return epilogue ? std::optional(Problem{*gemm, *epilogue, packed}) : std::nullopt;
  }

  /// As if the weights were floats, K-major.
  static std::optional<Gemm> as_packed_gemm(const Group& group) {
    const Node& rows = group.graph.operand(*group.anchor(), 0);
    const int64_t k = rows.shape.back();
    return as_gemm(rows, {.shape = {k, group.anchor()->shape.back()}, .strides = {1, k}}, group.output(0));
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

  /// A warp takes whole steps of packed weights.
  bool allows(const Config& config) const {
    return !packed || k_tile * config.k_tiles % packed->layout().step_k() == 0;
  }

  /// That a thread needs for the operands in flight.
  int64_t registers(const Config& config, DType dtype) const {
    const int64_t for_rows = block_rows() * config.k_tiles * static_cast<int64_t>(size_of(dtype)) / 4;
    if (!packed) return for_rows + config.columns * config.k_tiles / 2;
    // A lane also has the scales of two columns, the zeros of one, and what it is unpacking.
    const PackedLayout& layout = packed->layout();
    const int64_t steps = config.columns / 8 * config.k_tiles * k_tile / layout.step_k();
    return for_rows + steps * (4 + ceil_div(2 * layout.scale_bytes() + layout.zero_bytes(), 32)) + 8;
  }

  /// Lower is likelier to be fast. Wide blocks share their loads of the rows, as long as every SM has one.
  int64_t rank(const Config& config, int64_t processors) const {
    const int64_t blocks_an_sm = ceil_div(gemm.n, 8) * row_blocks() / processors;
    const int64_t columns = blocks_an_sm >= (packed ? 4 : 8) && gemm.m > 4 ? 32 : blocks_an_sm >= 2 ? 16 : 8;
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
    auto& params = writer.param<FewRowsParams<>>(
        instance("FewRows", matmul.dtype, packed ? packed->format() : "void", epilogue.bias_type(),
                 group.output(0).dtype, has_residual, block_rows(), config.columns / 8, config.k_tiles),
        "kernel");
    writer.bind(params.a, matmul.operands[0], {gemm.a.row_stride});
    if (packed)
      packed->bind(writer, params.packed);
    else
      writer.bind(params.b, matmul.operands[1], {gemm.b.column_stride});
    writer.bind(params.result, graph.outputs[0], {gemm.c.row_stride, gemm.c.column_stride});
    writer.bind(params.bias, epilogue.bias);
    if (has_residual) writer.bind(params.residual, epilogue.residual, {*epilogue.row_stride(epilogue.residual)});
    std::tie(params.m, params.n, params.k) = std::tie(gemm.m, gemm.n, gemm.k);
    writer.define_immediates();
    writer.line("p.kernel(", epilogue.write(writer, 1), ");");

    // The operands in flight must leave room in a thread's registers.
    const int64_t warp_limit = registers(config, matmul.dtype) > 80 ? few_rows_most_warps / 2 : few_rows_most_warps;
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

  bool keeps(const Op& op, std::span<const TensorSpec> operands, const Target& target) const override {
    if (!target.has_mma_sync) return false;
    if (const auto* unpack = std::get_if<Unpack>(&op))
      return PackedInputs::suit(unpack->format, operands, unpack->dtype);
    const auto* product = std::get_if<PackedMatMul>(&op);
    if (product == nullptr) return false;
    const TensorSpec& rows = operands[0];
    const int64_t k = rows.shape.back();
    return k % 8 == 0 && element_count(rows.shape) <= most_packed_rows * k && operands[1].shape[0] < 1 << 24 &&
           k < 1 << 24 && PackedInputs::suit(product->format, operands.subspan(1), rows.dtype) &&
           PackedInputs::suit_tensor_cores(operands.subspan(1), rows.dtype);
  }
  bool knows_quantized(const Op& op) const override { return !widens(op); }

  Fit accepts(const Group& group, const Target& target) const override {
    if (group.anchored_by<Unpack>())
      return target.has_mma_sync && PackedInputs::of(group, *group.anchor()) ? Fit{} : Fit::declined();
    if (Gemv::of(group, target)) return {};
    const std::optional<Problem> problem = Problem::of(group);
    if (!problem) return Fit::declined();
    const Gemm& gemm = problem->gemm;
    if (!target.has_mma_sync) return Fit::declined("it needs sm_80 or later");
    if (gemm.a.column_stride != 1 || gemm.b.row_stride != 1)
      return Fit::declined("both operands must be dense along the inner axis");
    if (!problem->is_aligned(group)) return Fit::declined("the inner axis must be made of aligned 16-byte vectors");
    return fits_32_bits(group) ? Fit{} : Fit::declined("it counts elements in 32 bits");
  }

  Fit accepts_merged(const Group& group, const Target& target) const override {
    if (Gemv::of(group, target)) return {};
    return target.has_clusters && PooledRow::of(group, target.processors) ? Fit{} : Fit::declined();
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    if (group.anchored_by<Unpack>()) return {"unpack"};
    std::vector<std::string> names;
    if (Gemv::of(group, device.target())) names.emplace_back("gemv");
    if (group.merged) return names.empty() ? std::vector<std::string>{"pooled"} : names;
    const std::optional<Problem> problem = Problem::of(group);
    if (!problem || !problem->is_aligned(group)) return names;
    std::vector<Config> configs = Config::all();
    std::erase_if(configs, [&](const Config& config) { return !problem->allows(config); });
    std::ranges::stable_sort(
        configs, {}, [&](const Config& config) { return problem->rank(config, device.properties().processors); });
    for (const Config& config : std::span(configs).first(effort == Tune::full ? configs.size() : 4))
      names.push_back(config.name());
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    if (group.anchored_by<Unpack>()) return load_unpack(group, device);
    if (candidate == "gemv") {
      const std::optional<Gemv> gemv = Gemv::of(group, device.target());
      if (!gemv) fail("it is not a GEMM of a few rows and constant weights");
      return gemv->build(device);
    }
    if (group.merged) {
      const std::optional<PooledRow> pooled = PooledRow::of(group, device.properties().processors);
      if (!pooled) fail("it is not a global pool and a GEMM for a few images");
      return load(pooled->write(group), device);
    }
    const std::vector<Config> configs = Config::all();
    const auto config = std::ranges::find(configs, candidate, &Config::name);
    if (config == configs.end()) fail("it has no candidate named ", candidate);
    const Problem problem = Problem::required(group);
    if (!problem.allows(*config)) fail(candidate, " would split a step of packed weights");
    KernelSpec spec = problem.write(group, *config);
    return problem.packed ? problem.packed->load_reader(std::move(spec), device) : load(std::move(spec), device);
  }
};

}  // namespace

const Provider& few_rows_provider() { return immortal<FewRowsProvider>(); }

}  // namespace rabbet::detail::cuda
