#include "backends/cuda/codegen/row_norm.h"

#include <cmath>

#include "core/shapes.h"

namespace rabbet::detail::cuda {
namespace {

class Matcher {
 public:
  Matcher(const Graph& graph, NodeId result) : graph_(graph), width_(graph[result].shape.back()) {}

  std::optional<RowNorm> match(NodeId id) const {
    RowNorm norm;
    id = without_vector(id, Fn::add, norm.shift);
    const Node& scaled = graph_[bare(without_vector(id, Fn::multiply, norm.gain))];
    if (!scaled.is(Fn::multiply) && !scaled.is(Fn::divide)) return std::nullopt;
    const size_t side = scaled.is(Fn::multiply) && graph_.operand(scaled, 0).shape != scaled.shape ? 1 : 0;
    const NodeId centred = bare(scaled.operands[side]);
    const NodeId radicand = under_root(scaled.operands[1 - side], scaled.is(Fn::divide) ? 0.5 : -0.5);
    const NodeId squares = averaged(radicand, norm.epsilon);
    if (squares == no_node || graph_[centred].shape != scaled.shape || !(norm.epsilon >= 0)) return std::nullopt;
    const Node& square = graph_[bare(squares)];
    if (!(square.is(Fn::square) || square.is(Fn::multiply)) || bare(square.operands.front()) != centred ||
        bare(square.operands.back()) != centred)
      return std::nullopt;

    norm.source = unwidened(scaled.operands[side]);
    if (const Node& node = graph_[centred]; node.is(Fn::subtract)) {
      double offset = 0;
      const NodeId terms = averaged(node.operands[1], offset);
      norm.centres = terms != no_node && offset == 0 && unwidened(terms) == unwidened(node.operands[0]);
      if (norm.centres) norm.source = unwidened(terms);
    }
    return norm;
  }

 private:
  template <class Predicate>
  NodeId under(NodeId id, Predicate skips_cast) const {
    for (;; id = graph_[id].operands[0]) {
      const Node& node = graph_[id];
      if (!node.is(Fn::cast) && !node.is<Reshape>()) return id;
      const Node& from = graph_.operand(node, 0);
      const bool skips = node.is<Reshape>()
                             ? !from.shape.empty() && !node.shape.empty() && from.shape.back() == node.shape.back()
                             : compute_type(from.dtype) == DType::f32 && skips_cast(node.dtype);
      if (!skips) return id;
    }
  }

  NodeId bare(NodeId id) const {
    return under(id, [](DType to) { return compute_type(to) == DType::f32; });
  }
  NodeId unwidened(NodeId id) const {
    return under(id, [](DType to) { return to == DType::f32; });
  }

  NodeId without_vector(NodeId id, Fn fn, NodeId& vector) const {
    const Node& node = graph_[bare(id)];
    for (size_t side = 0; node.is(fn) && side < 2; ++side) {
      const Node& other = graph_.operand(node, side);
      if (other.is<Input>() && other.as<Input>().constant && other.size() == width_ && other.shape.back() == width_ &&
          other.strides.back() == 1 && other.alignment == vector_bytes && compute_type(other.dtype) == DType::f32) {
        vector = node.operands[side];
        return node.operands[1 - side];
      }
    }
    return id;
  }

  /// x, if the value is x to the power of a half or of minus a half, as asked. Else no_node.
  NodeId under_root(NodeId id, double power) const {
    const Node& node = graph_[bare(id)];
    if (node.is(Fn::reciprocal) || (node.is(Fn::divide) && graph_.literal_value(node.operands[0]) == 1.0))
      return under_root(node.operands.back(), -power);
    const bool fits = node.is(power > 0 ? Fn::sqrt : Fn::rsqrt) ||
                      (node.is(Fn::pow) && graph_.literal_value(node.operands[1]) == power);
    return fits ? node.operands[0] : no_node;
  }

  /// x, if the value is the mean of each of x's rows plus a number, which is added to `offset`. Else no_node.
  NodeId averaged(NodeId id, double& offset) const {
    for (double factor = 1; id != no_node;) {
      const Node& node = graph_[bare(id)];
      if (const auto* op = std::get_if<Reduce>(&node.op)) {
        const bool fits = op->kind == Reduction::sum && op->axes == Axes{std::ssize(node.shape) - 1} &&
                          graph_.operand(node, 0).shape.back() == width_ &&
                          std::abs(factor * static_cast<double>(width_) - 1) < 1e-6;
        return fits ? node.operands[0] : no_node;
      }
      if (!node.is(Fn::add) && !node.is(Fn::multiply) && !node.is(Fn::divide)) break;
      const size_t side = !node.is(Fn::divide) && graph_.literal_value(node.operands[0]) ? 1 : 0;
      const std::optional<double> number = graph_.literal_value(node.operands[1 - side]);
      if (!number) break;
      if (node.is(Fn::add)) offset += factor * *number;
      if (!node.is(Fn::add)) factor *= node.is(Fn::multiply) ? *number : 1 / *number;
      id = node.operands[side];
    }
    return no_node;
  }

  const Graph& graph_;
  int64_t width_;
};

}  // namespace

std::optional<RowNorm> RowNorm::of(const Graph& graph, NodeId result) { return Matcher(graph, result).match(result); }

}  // namespace rabbet::detail::cuda
