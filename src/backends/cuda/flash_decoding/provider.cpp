// Attention for a few queries. Sets up the kernel of device/flash_decoding.cuh.
#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cuda/backend.h"
#include "backends/cuda/flash_decoding/device/sizes.h"
#include "backends/cuda/flash_decoding/pointwise.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_queries = 4;
constexpr int64_t most_head_size = 256;
constexpr int64_t most_rows = 7;
/// More would keep the GEMMs around it off its SMs.
constexpr int64_t most_shared_bytes = 44 << 10;

bool suits(std::span<const TensorSpec> operands) {
  const int64_t size = operands[0].shape.back();
  const auto is_float = [](const TensorSpec& spec) { return compute_type(spec.dtype) == DType::f32; };
  return is_float(operands[0]) && is_float(operands[1]) && operands[1].dtype == operands[2].dtype &&
         operands[0].shape.end()[-2] <= most_queries && size % 8 == 0 && size <= most_head_size &&
         operands[2].shape.back() == size && operands[1].shape.end()[-2] < 1 << 30;
}

/// What a candidate's name says.
struct Config {
  int64_t rows;
  int64_t splits;

  std::string name() const { return cat("rows", rows, "-splits", splits); }
};

class Problem {
 public:
  static std::optional<Problem> of(const Group& group) {
    const Graph& graph = group.graph;
    const Node& node = graph.nodes.back();
    if (!node.is<Attention>() || !suits(graph.specs_of(node.operands))) return std::nullopt;
    const Problem problem(group, node);
    return !group.merged || problem.takes_the_rest() ? std::optional(problem) : std::nullopt;
  }

  /// Best guess first: the keys are split until every SM has work, and shared only where there is work to spare.
  std::vector<Config> configs(const Target& target) const {
    std::vector<Config> configs;
    for (int64_t rows = 1; rows <= most_rows; ++rows) {
      for (int64_t splits = target.has_clusters ? 8 : 1; splits > 0 && sharers() % rows == 0; splits /= 2) {
        const bool is_idle = splits > 1 && 32 * splits > keys();
        if (!is_idle && (rows * splits == 1 || shared_bytes({rows, splits}) <= most_shared_bytes))
          configs.push_back({rows, splits});
      }
    }
    std::ranges::stable_sort(configs, {}, [&](const Config& config) {
      // Large clusters leave some SMs of each GPC out.
      const double load = static_cast<double>(ctas(config)) / (target.processors * (config.splits == 8 ? 0.875 : 1));
      const auto work = static_cast<double>(keys() * (config.rows + 1)) / static_cast<double>(config.splits);
      return std::max(std::ceil(load), 1.0) * (work + 128);
    });
    return configs;
  }

  KernelSpec write(const Config& config) const {
    const auto& op = node_.as<Attention>();
    const NodeId k = node_.operands[1];
    const NodeId v = node_.operands[2];
    const NodeId bias = node_.bias();
    const NodeId result = graph_.outputs.back();
    Shape clusters(node_.shape.begin(), node_.shape.end() - 1);
    clusters[row_axis_] /= config.rows;

    Writer writer(group_);
    writer.define_immediates();
    writer.param<float>("f32", "scale") = static_cast<float>(op.scale);
    const auto length = [&](NodeId id) { return '*' + writer.operand(id, {}); };
    Writer::Members members{{"clusters", writer.space(clusters)},
                            {"k", writer.operand(memory_of(k), key_strides(k))},
                            {"v", writer.operand(memory_of(v), key_strides(v))},
                            {"out", writer.operand(result, graph_[result].strides)},
                            {"count", op.has_count ? length(node_.key_count()) : writer.integer(keys())},
                            {"start", appends() ? length(graph_[graph_.root_of(k)].operands[2]) : "-1"},
                            {"scale", "p.scale"}};
    if (bias != no_node) members.emplace_back("bias", writer.operand(bias, strides_of(bias)));
    if (appends()) {
      members.emplace_back("new_k", writer.operand(graph_.root_of(k), {1}) + ".data");
      members.emplace_back("new_v", writer.operand(graph_.root_of(v), {1}) + ".data");
    }
    const bool is_early = graph_[memory_of(k)].as<Input>().settled && graph_[memory_of(v)].as<Input>().settled;
    const std::string kernel =
        writer.object(instance("FlashDecoding", graph_[k].dtype, node_.dtype, rank_ - 1, node_.shape.back(),
                               config.rows, row_axis_, config.splits, is_early, appends(), op.zero_for_nan,
                               bias != no_node, bias != no_node ? graph_[bias].dtype : DType::f32, op.bias_fills),
                      "kernel", members);
    writer.line(kernel, '(', join(write_elements(writer), ", "), ");");

    KernelSpec spec = writer.finish(
        {"flash_decoding/device/flash_decoding.cuh"},
        {.most_threads = decoding_threads, .least_blocks = config.rows <= 2 ? 2 : 1, .waits_by_itself = true},
        {{ctas(config), 1, decoding_threads, static_cast<size_t>(shared_bytes(config))}});
    spec.cluster = config.splits;
    spec.takes_most_shared_memory = true;
    return spec;
  }

 private:
  Problem(const Group& group, const Node& node)
      : group_(group), graph_(group.graph), node_(node), rank_(node.shape.size()) {
    const Strides k = key_strides(node.operands[1]);
    const Strides v = key_strides(node.operands[2]);
    row_axis_ = rank_ - 2;
    for (size_t axis = 0; axis + 1 < rank_; ++axis) {
      if (k[axis] == 0 && v[axis] == 0 && node.shape[axis] > sharers()) row_axis_ = axis;
    }
  }

  int64_t keys() const { return graph_.operand(node_, 1).shape[rank_ - 2]; }
  int64_t sharers() const { return node_.shape[row_axis_]; }
  int64_t ctas(const Config& config) const { return node_.size() / node_.shape.back() / config.rows * config.splits; }
  int64_t shared_bytes(const Config& config) const {
    return decoding_shared_bytes(static_cast<int>(node_.shape.back()), static_cast<int>(config.rows),
                                 static_cast<int>(config.splits));
  }
  bool appends() const { return graph_[graph_.root_of(node_.operands[1])].is<Append>(); }

  Strides strides_of(NodeId id) const { return broadcast_strides(graph_[id].shape, graph_[id].strides, rank_); }
  /// Over the leading axes, the queries and the keys.
  Strides key_strides(NodeId id) const {
    Strides strides = strides_of(id);
    strides.back() = std::exchange(strides[rank_ - 2], 0);
    return strides;
  }
  /// The input that holds the keys or the values.
  NodeId memory_of(NodeId id) const {
    const Node& root = graph_[graph_.root_of(id)];
    return root.is<Append>() ? root.operands[0] : id;
  }

  /// Whether it is all of a cache that gains one key, from a start that the keys' cache shares.
  bool is_whole_cache(NodeId id) const {
    const Node& root = graph_[graph_.root_of(id)];
    if (!root.is<Append>() || root.operands[2] != graph_[graph_.root_of(node_.operands[1])].operands[2]) return false;
    for (NodeId view = id; graph_[view].role() == Role::view; view = graph_[view].operands[0]) {
      if (graph_[view].is<Slice>()) return false;
    }
    const int64_t axis = root.as<Append>().axis;
    return graph_.operand(root, 1).shape[axis] == 1 && root.shape[axis] == keys() &&
           root.strides[axis] == graph_[id].strides[rank_ - 2] && is_pointwise(graph_, id);
  }

  bool takes_the_rest() const {
    const NodeId k = node_.operands[1];
    const NodeId v = node_.operands[2];
    const auto is_input = [&](NodeId id) { return id == no_node || graph_[id].is<Input>(); };
    const bool reads_caches = appends()
                                  ? is_whole_cache(k) && is_whole_cache(v) && graph_.root_of(k) != graph_.root_of(v)
                                  : is_input(k) && is_input(v);
    return reads_caches && is_input(node_.bias()) && is_pointwise(graph_, node_.operands[0]) &&
           graph_.outputs.size() == (appends() ? 3 : 1) &&
           std::ranges::count_if(graph_.nodes, &Node::is<Append>) == (appends() ? 2 : 0);
  }

  /// The kernel's functions for the queries, the new key and the new value.
  std::vector<std::string> write_elements(Writer& writer) const {
    PointwiseWriter pointwise(writer, graph_);
    std::vector<std::string> functions;
    for (size_t i = 0; i < 3; ++i) {
      std::vector<std::string> at;
      for (size_t axis = 0; axis + 1 < rank_; ++axis)
        at.push_back(i > 0 && axis + 2 == rank_ ? "0" : cat("at[", axis, ']'));
      at.emplace_back("column");
      const bool is_computed = i == 0 || appends();
      if (is_computed) pointwise.declare(node_.operands[i]);
      functions.push_back(cat("[&](auto& read, const auto& at, Index column) { return ",
                              is_computed ? pointwise.element(node_.operands[i], at) : "0.f", "; }"));
    }
    return functions;
  }

  const Group& group_;
  const Graph& graph_;
  const Node& node_;
  size_t rank_;
  size_t row_axis_ = 0;
};

class FlashDecodingProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "flash_decoding"; }

  bool keeps(const Op& composite, std::span<const TensorSpec> operands, const Target& /*target*/) const override {
    return std::holds_alternative<Attention>(composite) && suits(operands);
  }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    return Problem::of(group) ? Fit{} : Fit::declined();
  }
  Fit accepts_merged(const Group& group, const Target& target) const override { return accepts(group, target); }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    const std::vector<Config> configs = Problem::of(group).value().configs(device.target());
    std::vector<std::string> names(std::min<size_t>(configs.size(), effort == Tune::full ? SIZE_MAX : 3));
    for (size_t i = 0; i < names.size(); ++i) names[i] = configs[i].name();
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const Problem problem = Problem::of(group).value();
    const std::vector<Config> configs = problem.configs(device.target());
    const auto config = std::ranges::find(configs, candidate, &Config::name);
    if (config == configs.end()) fail("it has no candidate named ", candidate, " for these sizes");
    return load(problem.write(*config), device);
  }
};

}  // namespace

const Provider& flash_decoding_provider() { return immortal<FlashDecodingProvider>(); }

}  // namespace rabbet::detail::cuda
