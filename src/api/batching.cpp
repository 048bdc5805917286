#include "api/batching.h"

#include <algorithm>
#include <map>

#include "api/backends.h"
#include "api/call.h"
#include "api/composites.h"
#include "api/segmented.h"
#include "api/trace.h"
#include "core/key.h"
#include "graph/host_constant.h"
#include "passes/rewrite.h"
#include "plan/builder.h"

namespace rabbet::detail {
namespace {

/// The part of a value that belongs to some rows. Index i of the axis is in row i / step % batch.
struct Part {
  int64_t axis = -1;  ///< Or all of the value.
  int64_t step = 0;

  bool is_whole() const { return axis < 0; }
  auto operator<=>(const Part&) const = default;
};
using Parts = std::vector<Part>;

/// A view of a computed value. Any chain of views that shows the same elements gives the same one.
struct Formula {
  std::string source;
  Shape shape;
  Strides strides;
  int64_t offset = 0;

  std::string text() const {
    return Key().add(source, shape, broadcast_strides(shape, strides, shape.size()), offset).bytes();
  }
};

Formula stored(std::string_view description, const Shape& shape) {
  return {digest(description), shape, row_major_strides(shape)};
}

/// Exporters look a mask up at row * length + position, and spell `as_strided` the same way.
Graph without_idle_gathers(Graph graph) {
  const std::vector<bool> constant = graph.constant_nodes();
  const Trace::Pause pause;
  for (Node& node : graph.nodes) {
    if (!node.is<Gather>() || constant[node.operands[0]] || !constant[node.operands[1]] || node.size() == 0 ||
        !is_shaped_like_a_reshape(graph, node)) {
      continue;
    }
    const auto plan = build_plan(ancestry(graph, node.operands[1]), eager_settings(cpu_device()));
    const std::vector<int64_t> indices = call(*plan, {})[0].to_vector<int64_t>();
    if (indices[0] != 0 ||
        std::ranges::adjacent_find(indices, [](int64_t a, int64_t b) { return b != a + 1; }) != indices.end())
      continue;
    node.op = Reshape{node.shape};
    node.operands.pop_back();
  }
  return graph;
}

class Prover {
 public:
  Prover(Graph graph, std::uint64_t moment, int64_t batch, int64_t rows)
      : graph_(without_idle_gathers(inline_composites(std::move(graph), {.decompose = decompose}, {}))),
        moment_(moment),
        batch_(batch),
        rows_(rows),
        asked_(graph_.nodes.size()) {}

  std::optional<std::string> formula(Part of_ports) {
    const auto has_rows = [&](NodeId id) { return !graph_[id].shape.empty() && graph_[id].shape[0] == batch_; };
    for (const NodeId output : graph_.outputs) {
      if (!of_ports.is_whole() && !has_rows(output)) return std::nullopt;
      asked_[output].try_emplace(of_ports);
    }
    const std::vector<bool> constant = graph_.constant_nodes();
    for (NodeId id = graph_.size(); id-- > 0;) {
      for (auto& [part, demand] : asked_[id]) {
        if (graph_[id].is<Input>() ? part != of_ports : !follow(id, part, constant[id], demand)) return std::nullopt;
      }
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      for (auto& [part, demand] : asked_[id]) {
        if (!demand.formula) demand.formula = describe(id, part, demand.operands);
      }
    }
    Key key;
    for (const NodeId output : graph_.outputs) key.add(text_of(output, of_ports));
    return key.bytes();
  }

 private:
  struct Demand {
    Parts operands;
    std::optional<Formula> formula;
  };

  /// Asks for what a part is computed from.
  bool follow(NodeId id, Part part, bool is_constant, Demand& demand) {
    const Node& node = graph_[id];
    // Shape arithmetic counts by its result: it may start from the batch's size and still not depend on it.
    if (part.is_whole() && is_constant && !is_view(node) && node.size() <= longest_shape_list) {
      if (const std::optional<Tensor> value = small_constants_.evaluate(id)) {
        const std::string_view bytes(reinterpret_cast<const char*>(impl_of(*value).data), byte_count(node.spec()));
        demand.formula = stored(Key().add(node.dtype, bytes).view(), node.shape);
        return true;
      }
    }
    std::optional<Parts> operands = part.is_whole() ? Parts(node.operands.size()) : sources(node, part);
    if (!operands) return false;
    for (size_t i = 0; i < operands->size(); ++i) asked_[node.operands[i]].try_emplace((*operands)[i]);
    demand.operands = *std::move(operands);
    return true;
  }

  bool is_view(const Node& node) const {
    return node.role() == Role::view || (node.is(Fn::copy) && graph_.operand(node, 0).dtype == node.dtype);
  }

  std::optional<Parts> sources(const Node& node, Part part) const {
    const int64_t axis = part.axis;
    const int64_t from_end = std::ssize(node.shape) - axis;
    Parts aligned;  // as operands that broadcast are
    for (const NodeId id : node.operands) {
      const int64_t own = std::ssize(graph_[id].shape) - from_end;
      aligned.push_back(own >= 0 && graph_[id].shape[own] > 1 ? Part{own, part.step} : Part{});
    }
    const auto only_if = [&](bool holds) { return holds ? std::optional(aligned) : std::nullopt; };
    if (node.size() == 0) return std::nullopt;
    if (node.is<Elementwise>() || node.is<Broadcast>() || node.is<Reduce>()) return aligned;
    if (node.is<Reshape>()) return before_reshape(node, part);
    if (node.is<Permute>()) return Parts{{node.as<Permute>().order[axis], part.step}};
    if (const auto* slice = std::get_if<Slice>(&node.op))
      return only_if(slice->axis != axis || (slice->step == 1 && node.shape == graph_.operand(node, 0).shape));
    if (node.is<Gather>()) return node.as<Gather>().axis == axis ? Parts{{}, part} : aligned;
    if (node.is<MatMul>())
      return from_end == 1 ? Parts{{}, aligned[1]} : from_end == 2 ? Parts{aligned[0], {}} : aligned;
    if (node.is<Conv>() && axis == 0) return Parts{part, {}};
    if (node.is<Recurrence>() && axis == 1) return Parts{part, {}, part, {0, part.step}};
    if (node.is<Fft>()) return only_if(from_end > 2);
    if (node.is<Pool>()) return only_if(axis < 2);
    if (node.is<Pad>()) return only_if(node.as<Pad>().before[axis] == 0 && node.as<Pad>().after[axis] == 0);
    if (node.is<Concat>()) return only_if(node.as<Concat>().axis != axis || node.operands.size() == 1);
    if (node.is<Scatter>()) return only_if(node.as<Scatter>().axis != axis);
    if (node.is<Scan>()) return only_if(node.as<Scan>().axis != axis);
    if (node.is<ArgSort>()) return only_if(node.as<ArgSort>().axis != axis);
    return std::nullopt;  // constants among them: they may differ from row to row
  }

  std::optional<Parts> before_reshape(const Node& node, Part part) const {
    const int64_t run = part.step * row_major_strides(node.shape)[part.axis];  // of elements in one row
    const Shape& shape = graph_.operand(node, 0).shape;
    const Strides strides = row_major_strides(shape);
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (run % strides[axis] == 0 && shape[axis] * strides[axis] % (run * batch_) == 0)
        return Parts{{axis, run / strides[axis]}};
    }
    return std::nullopt;
  }

  std::string text_of(NodeId id, Part part) const { return formula_at(id, part).text(); }
  const Formula& formula_at(NodeId id, Part part) const { return asked_[id].at(part).formula.value(); }

  Formula describe(NodeId id, Part part, const Parts& operands) const {
    const Node& node = graph_[id];
    Shape shape = node.shape;
    if (!part.is_whole()) shape[part.axis] = shape[part.axis] / batch_ * rows_;
    if (is_view(node)) {
      Op view = node.op;
      if (node.is<Reshape>()) view = Reshape{shape};
      if (node.is<Broadcast>() || node.is(Fn::copy)) view = Broadcast{shape};
      Formula seen = formula_at(node.operands[0], operands[0]);
      const std::optional<ViewLayout> layout = view_layout(view, seen.shape, seen.strides);
      return layout ? Formula{seen.source, shape, layout->strides, seen.offset + layout->offset}
                    : stored(seen.text(), shape);
    }
    Key key;
    key.add(node.dtype, shape, node.is<Input>() ? id : no_node);
    if (node.is<Constant>() && node.as<Constant>().buffer_id > moment_) {
      key.add(HostConstant(node).bytes());
    } else {
      add_to_key(key, node.op);
    }
    if (node.is<Constant>()) key.add(node.strides);
    for (size_t i = 0; i < operands.size(); ++i) key.add(text_of(node.operands[i], operands[i]));
    return stored(key.view(), shape);
  }

  const Graph graph_;
  std::uint64_t moment_;
  int64_t batch_;
  int64_t rows_;
  SmallConstants small_constants_{graph_};
  std::vector<std::map<Part, Demand>> asked_;
};

}  // namespace

std::string formula_of(Graph graph, std::uint64_t moment) {
  return Prover(std::move(graph), moment, 1, 1).formula({}).value_or("");
}

std::optional<std::string> formula_of_rows(Graph graph, std::uint64_t moment, int64_t batch, int64_t rows) {
  return Prover(std::move(graph), moment, batch, rows).formula({0, 1});
}

}  // namespace rabbet::detail
