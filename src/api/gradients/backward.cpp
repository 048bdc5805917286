// The backward pass: it walks the current trace from its results to its primals, and records each node's rule.
#include <algorithm>
#include <map>
#include <utility>

#include "api/gradients/rules.h"
#include "api/trace.h"
#include "passes/rewrite.h"
#include "rabbet/compile.h"
#include "rabbet/creation.h"

namespace rabbet::detail {
namespace {

/// Sums `gradient`, which broadcasts to `full`, over the axes along which `shape` does. It still broadcasts to `shape`:
/// a view that repeated a row's value would keep its reader out of the kernel that computes it.
Tensor summed_to(Tensor gradient, const Shape& full, const Shape& shape) {
  const size_t added = full.size() - shape.size();
  Axes axes;
  for (size_t axis = 0; axis < full.size(); ++axis) {
    if (full[axis] != 1 && (axis < added || shape[axis - added] == 1)) axes.push_back(static_cast<int64_t>(axis));
  }
  if (!axes.empty()) gradient = wide_sum(broadcast_to(gradient, full), axes);
  const Shape& own = gradient.shape();
  return own.size() > shape.size() ? reshape(gradient, Shape(own.end() - std::ssize(shape), own.end())) : gradient;
}

[[noreturn]] void refuse_gradient(const Node& node) {
  fail("grad: ", is_8bit_float(node.dtype) ? cat("the ", node.dtype, " result of ") : "", name_of(node.op),
       node.label.empty() ? "" : " in ", node.label,
       " has no gradient: put its operands through stop_gradient, or leave it out");
}

Tensors vjp_of(const Node& node, const Pullback& at) {
  return std::visit(
      [&]<class T>(const T& op) -> Tensors {
        if constexpr (requires { vjp_rule(op, at); }) {
          return vjp_rule(op, at);
        } else if constexpr (T::role == Role::composite) {
          return vjp_through([&](Operands in) { return decomposed(op, in); }, at);
        } else if constexpr (std::is_same_v<T, Custom>) {
          if (!op.routine->is_own_gradient) refuse_gradient(node);
          Tensors cotangents = at.cotangents;
          for (size_t i = 0; i < cotangents.size(); ++i) {
            if (!cotangents[i].defined()) cotangents[i] = zeros(at.in[i].shape(), at.in[i].dtype());
          }
          return dispatch_several(op, cotangents);
        } else {
          refuse_gradient(node);
        }
      },
      node.op);
}

class BackwardPass {
 public:
  BackwardPass(Operands primals, Operands results, Operands cotangents) : trace_(*Trace::current()) {
    for (const Tensor& primal : primals) primals_.push_back(trace_.node_of(primal));
    first_ = std::ranges::min(primals_);
    std::vector<NodeId> seeds;
    for (size_t i = 0; i < cotangents.size(); ++i)
      seeds.push_back(cotangents[i].defined() ? trace_.node_of(results[i]) : no_node);
    states_.resize(graph().size() - first_);
    find_active();
    for (size_t i = 0; i < seeds.size(); ++i) {
      if (seeds[i] < first_) continue;
      trace_.begin_backward(seeds[i]);
      state(seeds[i]).is_reached = true;
      if (!is_active(seeds[i])) continue;
      add(seeds[i], is_floating(cotangents[i].dtype()) ? cotangents[i] : cast(cotangents[i], results[i].dtype()));
    }
  }

  Tensors run() {
    for (NodeId id = first_ + static_cast<NodeId>(states_.size()); id-- > first_;) {
      if (state(id).is_reached && !trace_.stops_gradient(id) && !state(id).is_primal) visit(id);
    }
    Tensors gradients;
    for (const NodeId id : primals_) gradients.push_back(take_gradient(id, true));
    return gradients;
  }

 private:
  struct State {
    bool is_primal = false;
    bool is_active = false;   ///< A float that changes smoothly with a primal.
    bool is_reached = false;  ///< A result depends on it.
    Tensor gradient;
    std::vector<SliceGradient> slices;
    std::map<size_t, NodeId> picks;  ///< Of several results.
  };

  const Graph& graph() const { return trace_.graph(); }
  State& state(NodeId id) { return states_[id - first_]; }
  bool is_active(NodeId id) const { return id >= first_ && states_[id - first_].is_active; }

  void find_active() {
    for (const NodeId id : primals_) state(id).is_primal = state(id).is_active = true;
    for (NodeId id = first_; id < graph().size(); ++id) {
      const Node& node = graph()[id];
      if (node.is<Pick>() && node.operands[0] >= first_) state(node.operands[0]).picks[node.as<Pick>().index] = id;
      if (!trace_.stops_gradient(id) && (is_floating(node.dtype) || has_several_results(node.op)) &&
          std::ranges::any_of(node.operands, [&](NodeId operand) { return is_active(operand); }))
        state(id).is_active = true;
    }
  }

  void add(NodeId id, const Tensor& gradient) {
    Tensor& total = state(id).gradient;
    total = total.defined() ? total + gradient : gradient;
  }

  /// In the node's type. Unless it is to be `whole`, it may only broadcast to the node's shape.
  Tensor take_gradient(NodeId id, bool whole) {
    const TensorSpec spec = graph()[id].spec();
    if (!state(id).slices.empty()) add(id, joined_slices(std::move(state(id).slices), spec.shape));
    Tensor gradient = std::exchange(state(id).gradient, {});
    if (!gradient.defined()) return gradient;
    // Between elementwise operations a wider type costs nothing.
    if (whole || !is_narrow_float(spec.dtype)) gradient = cast(gradient, spec.dtype);
    return whole && gradient.shape() != spec.shape ? broadcast_to(gradient, spec.shape) : gradient;
  }

  void visit(NodeId id) {
    const Node node = graph()[id];  // a copy, since the graph grows
    for (const NodeId operand : node.operands) {
      if (operand >= first_) state(operand).is_reached = true;
    }
    // Its codes are integers, so the gradient would be zero with no word of why.
    if (is_active(id) && (node.is(Fn::quantize) || is_8bit_float(node.dtype))) refuse_gradient(node);
    if (!is_active(id) || node.is<Pick>() || (node.size() == 0 && !has_several_results(node.op))) return;
    const LabelScope label(node.label);
    const Pullback at = pullback_at(id, node);
    if (std::ranges::none_of(at.cotangents, &Tensor::defined)) return;
    if (node.is<Slice>()) return state(node.operands[0]).slices.push_back({node.as<Slice>(), at.dy()});
    const Tensors gradients = vjp_of(node, at);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!at.wanted[i] || !gradients[i].defined()) continue;
      const Shape shape = graph()[node.operands[i]].shape;
      const bool follows_result = node.is<Elementwise>() || node.is<Broadcast>();
      const Shape full = follows_result ? node.shape : broadcast_shapes(gradients[i].shape(), shape).value();
      add(node.operands[i], summed_to(gradients[i], full, shape));
    }
  }

  Pullback pullback_at(NodeId id, const Node& node) {
    Pullback at;
    for (const NodeId operand : node.operands) {
      at.in.push_back(trace_.tensor_at(operand));
      at.wanted.push_back(is_active(operand));
      at.is_transposed.push_back(is_transposition(graph()[operand]));
    }
    if (!has_several_results(node.op)) state(id).picks = {{0, id}};
    for (const auto& [index, result] : state(id).picks) {
      at.results.push_back(trace_.tensor_at(result));
      at.cotangents.push_back(take_gradient(result, !node.is<Elementwise>() && !node.is<Broadcast>()));
    }
    return at;
  }

  Trace& trace_;
  std::vector<NodeId> primals_;
  NodeId first_;
  std::vector<State> states_;  ///< From the first primal on.
};

}  // namespace

Tensors backward(Operands primals, Operands results, Operands cotangents) {
  return primals.empty() ? Tensors() : BackwardPass(primals, results, cotangents).run();
}

Tensors vjp_through(const std::function<Tensors(Operands)>& body, const Pullback& at) {
  Tensors in = at.in;
  Tensors primals;
  for (size_t i = 0; i < in.size(); ++i) {
    if (at.wanted[i]) in[i] = primals.emplace_back(Trace::current()->identity(in[i]));
  }
  const Tensors found = backward(primals, body(in), at.cotangents);
  Tensors gradients(in.size());
  for (size_t i = 0, next = 0; i < in.size(); ++i) {
    if (at.wanted[i]) gradients[i] = found[next++];
  }
  return gradients;
}

Tensor broadcast_zeros(const Shape& shape, DType dtype) {
  // One row is real, so that kernels can load vectors of it.
  return broadcast_to(zeros(shape.empty() ? Shape() : Shape{shape.back()}, dtype), shape);
}

}  // namespace rabbet::detail
