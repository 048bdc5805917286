#include "backends/cuda/hopper/column_sums.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/leading_to.h"
#include "backends/cuda/hopper/kernels.h"

namespace rabbet::detail::cuda::hopper {
namespace {

constexpr size_t most_terms = 3;
/// With fewer, the GEMM is better off with split-K.
constexpr int64_t fewest_summed_rows_an_sm = 16;

/// The GEMM as a group of its own, with the sums' terms. Throws an Error that says why if the group is not of that
/// form.
struct Summed : Immovable {
  explicit Summed(const Group& whole) : product(*whole.anchor()), sums(sums_of(whole)), group(gemm_part(whole)) {
    problem.sums = sums;
    const GemmProblem& gemm = problem.gemm;
    if (gemm.prologue || gemm.batch > 1 || gemm.m % warp_rows != 0 || gemm.inputs[0].groups != Groups::none)
      fail("it sums only after a plain GEMM whose rows are a multiple of 16");
    Axes rows = row_major_order(product.shape.size());
    rows.erase(rows.begin() + static_cast<int64_t>(gemm.epilogue.column_axis()));
    for (const Node& node : whole.graph.nodes) {
      const auto is_left = [&](int64_t axis) { return node.shape[axis] > 1; };
      const bool is_small =
          node.shape.size() == product.shape.size() && node.size() == gemm.n() && std::ranges::none_of(rows, is_left);
      if (node.role() != Role::source && !is_small && (node.is<Reduce>() || node.shape != product.shape))
        fail("its sums, and what follows from them, must have one value for each column");
    }
    for (const NodeId id : sums.work) {
      const Node& node = group.graph[id];
      if (!node.is<Input>()) continue;
      const Strides strides = broadcast_strides(node.shape, node.strides, product.shape.size());
      const bool is_streamed = node.shape == product.shape && gemm.epilogue.row_stride(id).value_or(1) % 2 == 0 &&
                               node.alignment == vector_bytes;
      if (!is_streamed && std::ranges::any_of(rows, [&](int64_t axis) { return strides[axis] != 0; }))
        fail("the sums may read only aligned tensors like the result, and vectors along its columns");
    }
  }

  std::vector<Schedule> schedules(const Target& target) const { return schedules_for(problem, group, target); }

  const Node& product;
  SummedTerms sums;
  Group group;
  Problem problem = problem_of(group);

 private:
  SummedTerms sums_of(const Group& whole) const {
    const Graph& graph = whole.graph;
    const std::vector<int> levels = whole.reduction_levels();
    SummedTerms found;
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const auto is_large = [&](NodeId operand) { return graph[operand].shape == product.shape; };
      if (node.role() == Role::source || &node == &product) continue;
      if (const auto* op = std::get_if<Reduce>(&node.op)) {
        if (op->kind != Reduction::sum || compute_type(op->operand_type) != DType::f32 || !is_large(node.operands[0]))
          fail("its reductions must be sums of floats");
        found.terms.push_back(node.operands[0]);
      } else if (!node.is<Elementwise>() || (is_large(id) && levels[id] > 0) || levels[id] > 1) {
        fail("only elementwise work on the sums may follow them");
      }
    }
    for (const NodeId id : graph.outputs) {
      if (graph[id].shape != product.shape) continue;
      if (std::exchange(found.stored, id) != no_node || graph[id].dtype != product.dtype)
        fail("beside its sums it stores one tensor of the product's type");
    }
    if (found.stored == no_node || found.terms.size() > most_terms) fail("it takes a result and up to three sums");
    return found;
  }

  /// The usual epilogue takes as much as it can with no loads but its residual's. The rest is the sums' work.
  Group gemm_part(const Group& whole) {
    std::vector<NodeId> wanted = sums.terms;
    wanted.push_back(sums.stored);
    for (const NodeId source : std::views::reverse(elementwise_leading_to(whole.graph, sums.stored))) {
      const std::optional<Epilogue> epilogue = Epilogue::of(whole, source, true);
      if (!epilogue || epilogue->has_loads() || whole.graph[source].dtype != product.dtype) continue;
      Group part = part_of(whole, wanted);
      part.graph.outputs = {source};
      part.graph[source].strides = whole.graph[sums.stored].strides;
      part.graph[source].alignment = whole.graph[sums.stored].alignment;
      for (const NodeId id : wanted) sums.work.merge(elementwise_leading_to(whole.graph, id, source));
      return part;
    }
    fail("its result must follow from the product");
  }
};

int64_t parts_of(const Schedule& schedule) { return schedule.ctas / schedule.tiles_n; }

class SummingKernel final : public Kernel {
 public:
  SummingKernel(const Group& whole, const Summed& summed, const Schedule& schedule, DeviceImpl& device)
      : gemm_(load(gemm_kernel(summed.group, summed.problem, schedule), device)),
        stored_(std::ranges::find(whole.graph.outputs, summed.sums.stored) - whole.graph.outputs.begin()),
        terms_(summed.sums.terms.size()),
        term_bytes_(parts_of(schedule) * summed.problem.gemm.n() * sizeof(float)) {
    rest_ = generated_provider().build(final_sums(whole, summed, parts_of(schedule)), device, "small-cache");
    workspace_bytes = gemm_->workspace_bytes + rest_->workspace_bytes;
    if (stored_ == 0) overwritable = gemm_->overwritable;
    const std::vector<int> uses = summed.group.graph.use_counts();
    for (const size_t input : rest_->replaceable) {
      if (input >= terms_ && uses[whole.graph.inputs[inputs_[input - terms_]]] == 0)
        replaceable.push_back(inputs_[input - terms_]);
    }
    only_launches = reversible = true;
  }

  void launch(const Launch& launch) const override {
    gemm_->launch(
        {launch.inputs, launch.outputs.subspan(stored_, 1), launch.workspace, launch.stream, launch.backward});
    auto* const partials = static_cast<std::byte*>(launch.workspace);
    std::vector<const void*> inputs;
    inputs.reserve(terms_ + inputs_.size());
    for (size_t i = 0; i < terms_; ++i) inputs.push_back(partials + i * term_bytes_);
    for (const size_t i : inputs_) inputs.push_back(launch.inputs[i]);
    std::vector outputs(launch.outputs.begin(), launch.outputs.end());
    outputs.erase(outputs.begin() + static_cast<int64_t>(stored_));
    rest_->launch({inputs, outputs, partials + gemm_->workspace_bytes, launch.stream});
  }

 private:
  /// The group's small results, from the CTAs' sums. Those are its first inputs.
  Group final_sums(const Group& whole, const Summed& summed, int64_t parts) {
    const Graph& graph = whole.graph;
    const size_t row_axis = summed.problem.gemm.epilogue.column_axis() == 0 ? 1 : 0;
    Group rest;
    std::map<NodeId, NodeId> place;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (!graph[id].is<Reduce>()) continue;
      Shape shape = graph[id].shape;
      shape[row_axis] = parts;
      const NodeId partials =
          rest.graph.append({Input{}, {}, DType::f32, shape, row_major_strides(shape), vector_bytes});
      const Op total = parts > 1 ? Op(Reduce{Reduction::sum, {static_cast<int64_t>(row_axis)}})
                                 : Op(Elementwise{Fn::cast, graph[id].dtype});
      place[id] = rest.graph.append({total, {partials}, graph[id].dtype, graph[id].shape});
    }
    const std::function<NodeId(NodeId)> copied = [&](NodeId id) {
      if (const auto known = place.find(id); known != place.end()) return known->second;
      Node node = graph[id];
      for (NodeId& operand : node.operands) operand = copied(operand);
      if (node.is<Input>()) inputs_.push_back(whole.input_index(id));
      return place[id] = rest.graph.append(std::move(node));
    };
    for (const NodeId id : graph.outputs) {
      if (id == summed.sums.stored) continue;
      Node& output = rest.graph[rest.graph.outputs.emplace_back(copied(id))];
      std::tie(output.strides, output.alignment) = std::tie(graph[id].strides, graph[id].alignment);
    }
    return rest;
  }

  std::unique_ptr<Kernel> gemm_;
  std::unique_ptr<Kernel> rest_;
  size_t stored_;  ///< Among the outputs.
  size_t terms_;
  size_t term_bytes_;
  std::vector<size_t> inputs_;  ///< The places of the second kernel's other inputs.
};

}  // namespace

bool has_column_sums(const Group& group) {
  return group.merged && std::ranges::count(group.graph.nodes, Role::contraction, &Node::role) == 1 &&
         std::ranges::any_of(group.graph.nodes, &Node::is<Reduce>);
}

// With constant weights a norm has no statistics to take.
Fit column_sums_fit(const Group& group, const Target& target) {
  if (!is_16bit_float(group.anchor()->dtype) || widens(group.anchor()->op)) return Fit::declined();
  try {
    const Summed summed(group);
    const bool is_likely = !summed.problem.has_constant_weights &&
                           summed.problem.gemm.m >= fewest_summed_rows_an_sm * target.processors &&
                           !summed.schedules(target).empty();
    return is_likely ? Fit{} : Fit::declined();
  } catch (const Error& error) {
    return Fit::declined(error.what());
  }
}

std::vector<std::string> column_sums_candidates(const Group& group, const Target& target, Tune effort) {
  std::vector<Schedule> schedules = Summed(group).schedules(target);
  if (effort != Tune::full) {
    std::ranges::stable_partition(schedules, [](const Schedule& one) { return one.tiling.usual; });
    schedules.resize(std::min<size_t>(schedules.size(), 6));
  }
  std::vector<std::string> names(schedules.size());
  std::ranges::transform(schedules, names.begin(), [](const Schedule& one) { return one.tiling.name(); });
  return names;
}

std::unique_ptr<Kernel> column_sums_kernel(const Group& group, DeviceImpl& device, const std::string& candidate) {
  const Summed summed(group);
  for (const Schedule& schedule : summed.schedules(device.target())) {
    if (schedule.tiling.name() == candidate) return std::make_unique<SummingKernel>(group, summed, schedule, device);
  }
  fail("that tile does not suit these sizes");
}

std::string declare_column_sums(Writer& writer, const Graph& graph, const Problem& problem, const Schedule& schedule) {
  const Epilogue& epilogue = problem.gemm.epilogue;
  const auto& [stored, terms, work] = problem.sums.value();
  const Node& source = graph[epilogue.result];
  std::vector<std::string> streamed;
  writer.line("const auto work = [&](Array<", source.dtype, ", 2>& pair, Index row, Index column) {");
  for (const NodeId id : work) {
    const Node& node = graph[id];
    if (!node.is<Input>()) continue;
    if (const std::optional<int64_t> stride = node.shape == source.shape ? epilogue.row_stride(id) : std::nullopt) {
      const std::string tensor = writer.operand(id, {*stride});
      streamed.push_back(cat(tensor, ".data + Index(row * ", tensor, ".stride(0) + column)"));
      writer.line("const auto x", id, " = load_vector<2>(", streamed.back(), ");");
    } else {
      const Strides strides = broadcast_strides(node.shape, node.strides, source.shape.size());
      const std::string vector = writer.operand(id, {strides[epilogue.column_axis()]});
      writer.line("const auto x", id, " = load_elements<Access::strided, 2>(", vector, ".data + column * ", vector,
                  ".stride(0), ", vector, ".stride(0), 2);");
    }
  }
  writer.line("Array<Array<f32, 2>, ", terms.size(), "> terms;");
  writer.line("UNROLL for (int i = 0; i < 2; ++i) {");
  for (const NodeId id : work) {
    writer.define(id, id == epilogue.result   ? "to_compute(pair[i])"
                      : graph[id].is<Input>() ? cat("to_compute(x", id, "[i])")
                      : id == stored
                          ? cat("to_compute(pair[i] = to_storage<", source.dtype, ">(", writer.formula(id), "))")
                          : writer.formula(id));
  }
  for (size_t i = 0; i < terms.size(); ++i)
    writer.line("terms[", i, "][i] = ", writer.value_as(terms[i], DType::f32), ';');
  writer.line('}');
  writer.line("return terms;");
  writer.line("};");
  writer.line("const auto prefetch = [&](Index row, Index column) {");
  for (const std::string& address : streamed) writer.line("prefetch_l2(", address, ");");
  writer.line("};");

  const int64_t parts = parts_of(schedule);
  const std::array arguments{writer.workspace(terms.size() * parts * problem.gemm.n() * sizeof(float)),
                             writer.integer(problem.gemm.m), writer.integer(problem.gemm.n()), writer.integer(parts)};
  return cat(instance("column_sums", "Config", terms.size(), stored != epilogue.result), "(work, prefetch, ",
             join(arguments, ", "), ')');
}

}  // namespace rabbet::detail::cuda::hopper
