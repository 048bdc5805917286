#include "backends/cuda/hopper/deferred_norm.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "backends/cuda/hopper/kernels.h"

namespace rabbet::detail::cuda::hopper {
namespace {

/// A wider norm is a small share of its layer, and not worth a second copy of the weights for other plans to ignore.
constexpr int64_t widest_norm = 1536;
/// With fewer, the GEMMs are better off with split-K.
constexpr int64_t fewest_rows_an_sm = 12;

std::string declare_params(Writer& writer, const Graph& graph, const GemmProblem& gemm, const NormPart& part) {
  const GemmInputs& inputs = gemm.inputs[0];
  auto& params = writer.param<NormParams<>>(
      instance("NormParams", graph[inputs.b].dtype, type_of(graph, part.norm.gain), type_of(graph, part.norm.shift)),
      "norm");
  writer.bind(params.source, part.is_stored ? inputs.a : no_node);
  writer.bind(params.weights, inputs.b);
  writer.bind(params.gain, part.norm.gain);
  writer.bind(params.shift, part.norm.shift);
  params.rows = gemm.batch * gemm.m;
  params.width = inputs.channels;
  params.columns = gemm.n();
  params.part_width = part.part_width;
  params.parts = ceil_div(inputs.channels, std::max<int64_t>(part.part_width, 1));
  params.share = 1 / static_cast<float>(inputs.channels);
  params.epsilon = static_cast<float>(part.norm.epsilon);
  return "p.norm";
}

/// The two GEMMs as groups of their own. Throws an Error that says why if the group is no such pair.
struct Pair : Immovable {
  explicit Pair(const Group& whole) {
    const Graph& graph = whole.graph;
    const Node& product = *std::ranges::find_if(std::views::reverse(graph.nodes), &Node::is<MatMul>);
    const NodeId a = product.operands[0];
    const std::optional<RowNorm> found = RowNorm::of(graph, a);
    if (!found) fail("between two GEMMs it takes only a layer norm or an RMS norm");
    norm = *found;
    normal = graph.root_of(a);
    const auto is_dense = [&](NodeId id) {
      const Node& node = graph[id];
      return node.dtype == product.dtype && is_16bit_float(node.dtype) && is_row_major(node.shape, node.strides) &&
             node.alignment == vector_bytes;
    };
    const auto is_expected = [&](NodeId id) { return id == norm.source || id == normal || id == graph.outputs.back(); };
    if (!is_dense(norm.source) || !is_dense(normal) || !is_dense(a) ||
        !std::ranges::all_of(graph.outputs, is_expected) || graph.outputs.back() <= a)
      fail("the norm must be all that lies between the GEMMs");

    groups[0] = part_of(whole, {norm.source});
    groups[1] = whole;
    groups[1].graph[a].op = Input{};
    groups[1].graph[a].operands.clear();
    groups[1].graph.inputs.push_back(a);
    groups[1] = part_of(groups[1], {graph.outputs.back()});
    for (const Group& group : groups) {
      const Problem& problem = problems.emplace_back(problem_of(group));
      if (problem.gemm1 || problem.gemm.prologue || problem.gemm.inputs.size() > 1 ||
          !graph[problem.gemm.epilogue.gemms[0]].is<MatMul>() || problem.gemm.n() % box_columns != 0)
        fail("beside a norm it takes plain GEMMs whose widths are multiples of 64");
    }
    if (std::ranges::count(graph.nodes, Role::contraction, &Node::role) != 2 || groups[1].graph.use_counts()[a] != 1)
      fail("the norm must be all that lies between the GEMMs");
    const std::vector<int> uses = graph.use_counts();
    const NodeId weights = product.operands[1];
    if (!problems[1].has_constant_weights || uses[weights] > 1 || graph[weights].strides != Strides{1, width()})
      fail("after a norm it needs constant weights");
    problems[0].norm = {true, norm};
    problems[1].norm = {false, norm, contains(graph.outputs, normal)};
    bias = std::exchange(problems[1].gemm.epilogue.bias, no_node);
  }

  int64_t width() const { return problems[0].gemm.n(); }
  int64_t rows() const { return problems[0].gemm.epilogue.rows(); }
  std::vector<Schedule> schedules(size_t i, const Target& target) const {
    return schedules_for(problems[i], groups[i], target);
  }

  RowNorm norm;
  NodeId normal;
  NodeId bias;  ///< The second GEMM's, which is packed with its weights.
  std::array<Group, 2> groups;
  std::vector<Problem> problems;
};

Packing folded_weights(const Pair& pair, DeviceImpl& device) {
  constexpr int64_t warps = 8;
  const GemmProblem& gemm = pair.problems[1].gemm;
  const NodeId weights = gemm.inputs[0].b;
  Group group = pair.groups[1];
  Packing packing{group.input_index(weights),
                  cat("folded-norm/", pair.norm.gain != no_node, pair.norm.shift != no_node, pair.bias != no_node),
                  byte_count(group.graph[weights].spec()) + (gemm.n() + 1) * (sizeof(ColumnTerms) + sizeof(float))};
  std::vector sources{weights};
  for (const NodeId id : {pair.norm.gain, pair.norm.shift, pair.bias}) {
    if (id == no_node) continue;
    packing.others.push_back(group.input_index(id));
    sources.push_back(id);
  }
  group.graph.inputs = sources;

  Writer writer(group);
  const std::array arguments{declare_params(writer, group.graph, gemm, {false, pair.norm}),
                             pair.bias != no_node ? writer.operand(pair.bias, {}) : "static_cast<const void*>(nullptr)",
                             writer.patched(cat(group.graph[weights].dtype, '*'), ParamPatch::output),
                             writer.patched("i64", ParamPatch::grid_value)};
  writer.line("fold_norm(", join(arguments, ", "), ");");
  const auto pass = [&](int64_t is_first) {
    return KernelSpec::Grid{gemm.n() / warps, 1, warps * warp_size, 0, {is_first}};
  };
  return packing_by(
      writer.finish({"hopper/device/deferred_norm.cuh"}, {warps * warp_size}, {pass(1), pass(0)}, "fold_norm"), device,
      std::move(packing));
}

/// Both kernels find the moments at the start of the workspace.
class PairKernel final : public Kernel {
 public:
  PairKernel(const Group& whole, const Pair& pair, std::unique_ptr<Kernel> first, std::unique_ptr<Kernel> second)
      : first_(std::move(first)), second_(std::move(second)), source_offset_(first_->workspace_bytes) {
    const std::vector<NodeId>& outputs = whole.graph.outputs;
    source_ = std::ranges::find(outputs, pair.norm.source) - outputs.begin();
    normal_ = std::ranges::find(outputs, pair.normal) - outputs.begin();
    workspace_bytes =
        source_offset_ + (source_ < outputs.size() ? 0 : byte_count(whole.graph[pair.norm.source].spec()));
    const std::vector<int> uses = whole.graph.use_counts();
    for (const size_t input : first_->overwritable) {
      if (uses[whole.graph.inputs[input]] == 1) overwritable.push_back(input);
    }
    only_launches = reversible = true;
  }

  void launch(const Launch& launch) const override {
    void* source = source_ < launch.outputs.size() ? launch.outputs[source_]
                                                   : static_cast<std::byte*>(launch.workspace) + source_offset_;
    first_->launch({launch.inputs, {&source, 1}, launch.workspace, launch.stream, launch.backward});
    std::vector inputs(launch.inputs.begin(), launch.inputs.end());
    inputs.push_back(source);
    const std::array outputs{launch.outputs.back(),
                             normal_ < launch.outputs.size() ? launch.outputs[normal_] : nullptr};
    second_->launch({inputs, outputs, launch.workspace, launch.stream, launch.backward});
  }

 private:
  std::unique_ptr<Kernel> first_;
  std::unique_ptr<Kernel> second_;
  size_t source_offset_;
  size_t source_;  ///< These two are places among the outputs, or past them.
  size_t normal_;
};

}  // namespace

bool has_deferred_norm(const Group& group) {
  return group.merged && std::ranges::count_if(group.graph.nodes, &Node::is<MatMul>) == 2 &&
         std::ranges::any_of(group.graph.nodes, &Node::is<Reduce>);
}

Fit deferred_norm_fit(const Group& group, const Target& target) {
  try {
    const Pair pair(group);
    const bool is_likely = pays(pair.problems[1], target.processors) && pair.width() <= widest_norm &&
                           pair.rows() >= fewest_rows_an_sm * target.processors && !pair.schedules(0, target).empty() &&
                           !pair.schedules(1, target).empty();
    return is_likely ? Fit{} : Fit::declined();
  } catch (const Error& error) {
    return Fit::declined(error.what());
  }
}

std::vector<std::string> deferred_norm_candidates(const Group& group, const Target& target, Tune effort) {
  const Pair pair(group);
  std::array all{pair.schedules(0, target), pair.schedules(1, target)};
  for (std::vector<Schedule>& schedules : all) {
    if (effort != Tune::full)
      std::ranges::stable_partition(schedules, [](const auto& one) { return one.tiling.usual; });
    schedules.resize(std::min<size_t>(schedules.size(), effort == Tune::full ? 8 : 4));
  }
  // Along the diagonals, so that the first few compile every kernel.
  std::vector<std::string> names;
  for (size_t shift = 0; shift < all[1].size(); ++shift) {
    for (size_t i = 0; i < all[0].size(); ++i)
      names.push_back(cat(all[0][i].tiling.name(), '+', all[1][(i + shift) % all[1].size()].tiling.name()));
  }
  return names;
}

std::unique_ptr<Kernel> deferred_norm_kernel(const Group& group, DeviceImpl& device, const std::string& candidate) {
  Pair pair(group);
  const size_t plus = candidate.find('+');
  const std::array names{candidate.substr(0, plus), candidate.substr(plus + 1)};
  std::array<std::unique_ptr<Kernel>, 2> kernels;
  int64_t part_width = 0;
  for (size_t i = 0; i < 2; ++i) {
    const std::vector<Schedule> schedules = pair.schedules(i, device.target());
    const auto schedule = std::ranges::find(schedules, names[i], [](const Schedule& one) { return one.tiling.name(); });
    if (schedule == schedules.end()) fail("that tile does not suit these sizes");
    if (i == 0) part_width = schedule->tiling.n;
    if (auto& part = pair.problems[i].norm) part->part_width = part_width;
    kernels[i] = load(gemm_kernel(pair.groups[i], pair.problems[i], *schedule), device);
  }
  auto kernel = std::make_unique<PairKernel>(group, pair, std::move(kernels[0]), std::move(kernels[1]));
  kernel->packings = {folded_weights(pair, device)};
  return kernel;
}

std::string declare_norm(Writer& writer, const Graph& graph, const GemmProblem& gemm, const NormPart& part) {
  const int64_t parts = ceil_div(part.comes_first ? gemm.n() : gemm.inputs[0].channels, part.part_width);
  const std::string moments = writer.workspace(gemm.batch * gemm.m * parts * sizeof(RowMoments));
  if (part.comes_first) {
    return cat(instance("TakeMoments", part.norm.centres), "{{}, ", moments, ", u32(", writer.integer(parts), "), u32(",
               writer.integer(gemm.n()), ")}");
  }
  const DType dtype = graph[gemm.inputs[0].b].dtype;
  const std::array members{declare_params(writer, graph, gemm, part), moments,
                           writer.patched(cat(dtype, '*'), ParamPatch::output, 1)};
  return cat(instance("DeferredNorm", dtype, type_of(graph, part.norm.gain), type_of(graph, part.norm.shift),
                      part.norm.centres, part.is_stored),
             "{{}, ", join(members, ", "), '}');
}

}  // namespace rabbet::detail::cuda::hopper
